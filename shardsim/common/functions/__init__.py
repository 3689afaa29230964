"""What Tensor's methods and the functions of `ops` share, written on graph values."""
