"""Tensors, parameters and their initial values."""
