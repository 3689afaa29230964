# No overheads: the hardware's own rates, and just the memory that shardsim's executor holds.
format: 1
name: an ideal stack
overlaps_gathers: false
overlaps_reductions: false
updates_in_place: false
matmul_efficiency: 1
fused_efficiency: 1
memory_efficiency: 1
intra_node_efficiency: 1
inter_node_efficiency: 1
tp_hidden: 1
activation_factor: 1
operand_stall: 0.5
fp8_passes: 0
kernel_gap: 0
kernel_launch: 0
collective_launch: 0
interference: 0
straggling: 0
step_overhead: 0
workspace: 0
staging: 0
allocator_slack: 0
fixed_bytes: 0
composite_efficiency: 1
ragged_stall: 0
send_overhead: 0
