"""From a cell to a plan that can be printed, run and verified."""
