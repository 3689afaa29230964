"""Files in and out: text, YAML and JSON, tables, units, checkpoints, traces and bundled data."""
