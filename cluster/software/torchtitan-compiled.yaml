format: 1
name: torchtitan with torch.compile
selective: products
fuses: all
overlaps_sends: true
defers_reductions: true
