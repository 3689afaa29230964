description: For the MLP. Each block is a column-parallel layer, then a row-parallel one.

mesh: {data: -1, model: 2}

ops:
  embed.matmul: [[data, 1], [1, 1]]
  embed.bias_add: [[data, 1], [1]]
  up.matmul: [[data, 1], [model, 1]]
  up.bias_add: [[data, model], [model]]
  blocks.*.relu.*: [[data, model]]
  down.matmul: [[data, model], [1, model]]
  down.bias_add: [[data, 1], [1]]
  blocks.*.add: [[data, 1], [data, 1]]
