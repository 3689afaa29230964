"""Cases of the neural-network ops."""

CASES = []
