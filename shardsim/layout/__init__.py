"""Which box of a tensor each rank holds, and the moves between layouts. Knows no op."""
