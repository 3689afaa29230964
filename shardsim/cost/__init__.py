"""The hardware, the software stack, and the time and memory of a program on them."""
