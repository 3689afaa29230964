# Fitted by `shardsim calibrate` to 146 measured runs.
# Bare numbers are in seconds, bytes and FLOPs.
format: 1
name: LLM Foundry
fp32_gradients: false
regathers: false
recomputes_all: false
defers_reductions: false
selective: cells
stages: even
fuses: ops
overlaps_gathers: true
overlaps_reductions: true
overlaps_backward: false
overlaps_sends: false
scatters_sends: false
persistent_buffers: false
frees_late: false
in_place: true
matmul_efficiency: 0.892
fused_efficiency: 0.305
memory_efficiency: 0.686
composite_efficiency: 0.325
operand_stall: 0.576
ragged_stall: 1.0
fp8_passes: 1.15
kernel_gap: 4.13e-06
kernel_launch: 2.05e-05
collective_launch: 0.0001
send_overhead: 0.0003
intra_node_efficiency: 0.809
inter_node_efficiency: 0.449
interference: 0.408
tp_hidden: 0.5
straggling: 0.00874
step_overhead: 0.00574
activation_factor: 1.1
workspace: 1.5
late_frees: 16.0
buckets: 0.5
staging: 0.5
stranding: 0.5
allocator_slack: 0.05
fixed_bytes: 268000000
validation:
  runs: 146
  clusters: ['A100 40 GB, RoCE', 'A100 80 GB, RoCE', 'H100 80 GB, InfiniBand']
  devices: [8, 512]
  features: [fp8, zero_stage]
  step_ratio: [0.92, 1.11]
