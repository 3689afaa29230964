"""Primitives and functions, as MindSpore users write them."""
