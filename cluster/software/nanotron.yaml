format: 1
name: nanotron
regathers: true
stages: greedy
overlaps_gathers: false
persistent_buffers: true
overlaps_backward: true
frees_late: true
