# The CPU devices that shardsim itself runs on: one core each, joined by shared memory.
# These are round figures for an ordinary laptop, not measurements.
format: 1
name: Emulated CPU devices
peak_flops: {fp32: 20 GFLOP/s}
memory_bytes: 16 GiB
memory_bandwidth: 5 GB/s
devices_per_node: 64
intra_node_bandwidth: 2 GB/s
inter_node_bandwidth: 1 GB/s
intra_node_latency: 2 us
inter_node_latency: 20 us
matmul_share: 1
intra_node_share: 1
inter_node_share: 1
software: ideal
