# Fitted by `shardsim calibrate` to 183 measured runs.
# Bare numbers are in seconds, bytes and FLOPs.
format: 1
name: Megatron-DeepSpeed
fp32_gradients: false
regathers: true
recomputes_all: true
defers_reductions: false
selective: cells
stages: even
fuses: chains
overlaps_gathers: false
overlaps_reductions: false
overlaps_backward: true
overlaps_sends: false
scatters_sends: true
persistent_buffers: true
frees_late: false
in_place: true
matmul_efficiency: 0.957
fused_efficiency: 0.5
memory_efficiency: 1.0
composite_efficiency: 0.365
operand_stall: 0.507
ragged_stall: 1.5
fp8_passes: 1.5
kernel_gap: 6.95e-06
kernel_launch: 4.93e-05
collective_launch: 6.35e-05
send_overhead: 0.000682
intra_node_efficiency: 1.0
inter_node_efficiency: 0.923
interference: 0.2
tp_hidden: 0.494
straggling: 0.00578
step_overhead: 0.00568
activation_factor: 1.1
workspace: 1.5
late_frees: 16.0
buckets: 0.5
staging: 0.5
stranding: 0.5
allocator_slack: 0.05
fixed_bytes: 268000000
validation:
  runs: 183
  clusters: ['A100 40 GB, RoCE', 'A100 80 GB, 800 Gbit/s per node']
  devices: [2, 512]
  features: [pp, tp]
  step_ratio: [0.88, 1.21]
