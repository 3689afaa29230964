description: For LeNet. Convolutions cut the batch; fc1 cuts its outputs and fc2 its inputs.

# -1 takes the rest, so that 8 devices are 4 by 2, and 6 are 3 by 2.
mesh: {data: -1, model: 2}

# Per op, a list for each input, with the mesh axes that cut each dimension; 1 leaves it whole.
# Ops that are not named here cut the batch over all devices. `shardsim plan` shows the names.
ops:
  fc1.matmul: [[data, 1], [model, 1]]
  fc1.bias_add: [[data, model], [model]]
  relu3.*: [[data, model]]
  fc2.matmul: [[data, model], [1, model]]
