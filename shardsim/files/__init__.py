"""Reading the files that people write: text, YAML and JSON, units, bundled data."""
