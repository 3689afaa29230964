"""PyTorch modules as cells. Only `capture` and what it imports use PyTorch."""
