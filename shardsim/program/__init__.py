"""The lowered program that is executed, costed and reported: data only."""
