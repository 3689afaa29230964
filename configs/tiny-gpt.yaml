description: A tiny GPT that learns a text file, with data, tensor and pipeline parallelism.

model: {name: transformer, layers: 2, hidden: 64, heads: 4, ffn: 256, vocab: 256, seq: 32}
data: {path: tiny-gpt.txt}    # any text file: its bytes are the tokens
train: {global_batch: 16, steps: 250, optimizer: adam, lr: 1.0e-3, seed: 0}
parallel: {devices: 8, dp: 2, tp: 2, pp: 2, micro_batch: 4, schedule: 1f1b}
