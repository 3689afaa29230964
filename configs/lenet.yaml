description: LeNet on MNIST, with a strategy file that mixes data and model parallelism.

model: {name: lenet}
data: {name: mnist}    # 4,000 images to train on and 1,000 to score
train: {global_batch: 64, steps: 300, optimizer: momentum, lr: 0.02, seed: 0}
parallel:
  devices: 8
  mode: semi_auto
  strategy: lenet      # strategies/lenet.yaml
