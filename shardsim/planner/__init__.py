"""From a graph to a program: choosing each op's cuts, lowering, and pipelining."""
