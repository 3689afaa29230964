"""From a job file to a workload that can be planned, checked and trained."""
