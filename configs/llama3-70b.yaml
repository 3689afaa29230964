description: Llama 3 70B on 256 H100s, with tensor parallelism and sharded weights.

model:
  name: transformer
  layers: 80
  hidden: 8192
  heads: 64
  kv_heads: 8
  ffn: 28672
  gated_ffn: true
  vocab: 128256
  seq: 8192
  tied_embeddings: false
  flash_attention: true
train: {global_batch: 256, optimizer: adamw, lr: 1.0e-4, precision: bf16}
parallel:
  devices: 256
  dp: 32
  tp: 8
  zero_stage: 3
  sequence_parallel: true
  recompute: full
cluster: h100-sxm
software: torchtitan-compiled
