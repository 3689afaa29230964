format: 1
name: torchtitan
selective: products
overlaps_sends: true
defers_reductions: true
