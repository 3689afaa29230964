# Only `model` and `parallel.devices` are required. Paths are relative to this file.
# Any key can be overridden for one command: shardsim plan JOB --set parallel.devices=6
description: A small residual MLP on random inputs, with every common key explained.

model:
  name: mlp            # lenet | mlp | transformer; or instead, your own: `python: net.py:build`
  layers: 4
  hidden: 128
  ffn: 512

train:
  global_batch: 64     # rows per step, over all devices
  steps: 50
  optimizer: adam      # sgd | momentum | adam | adamw
  lr: 1.0e-3
  precision: fp32      # fp32 | fp16 | bf16 | fp8
  seed: 0

parallel:
  devices: 8
  mode: semi_auto      # ops without a strategy cut the batch; `auto` searches for theirs
  # strategy: mlp      # per-op strategies: a file, or a name from `shardsim list`
  # memory_limit: 2 GiB
  # zero_stage: 1

cluster: emulated      # the hardware that estimates assume: a file, or a name from `shardsim list`

# data: {name: mnist}  # or {path: FILE}: IDX, CSV, NPZ or text. Left out: seeded random inputs
# runtime: {actors: 2} # the Ray actors that the devices are packed on
