description: GPT-3 175B on 64 A100s, with tensor parallelism and an interleaved pipeline.

model:
  name: transformer
  layers: 96
  hidden: 12288
  heads: 96
  ffn: 49152
  vocab: 51200
  seq: 2048
train: {global_batch: 64, optimizer: adam, lr: 1.0e-4, precision: fp16}
parallel:
  devices: 64
  tp: 8
  pp: 8
  micro_batch: 1
  schedule: interleaved-1f1b
  interleaving: 3
  recompute: full
cluster: a100-80gb
software: megatron
