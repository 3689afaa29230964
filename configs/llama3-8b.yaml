description: Llama 3 8B on 64 H100s, fully sharded.

model:
  name: transformer
  layers: 32
  hidden: 4096
  heads: 32
  kv_heads: 8
  ffn: 14336
  gated_ffn: true
  vocab: 128256
  seq: 8192
  tied_embeddings: false
  flash_attention: true
train: {global_batch: 64, optimizer: adamw, lr: 1.0e-4, precision: bf16}
parallel:
  devices: 64
  dp: 64
  zero_stage: 3
  recompute: selective
cluster: h100-sxm
software: torchtitan-compiled
