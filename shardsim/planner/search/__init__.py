"""Choosing the strategies that were left open."""
