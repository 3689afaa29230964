"""The SSA graph: what an op is, tracing, autodiff, printing and a verifier."""
