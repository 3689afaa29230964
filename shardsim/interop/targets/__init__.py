"""The frameworks that a plan can be written for, a file each."""
