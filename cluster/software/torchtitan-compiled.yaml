format: 1
name: torchtitan with torch.compile
selective: products
compiled: true
overlaps_sends: true
