"""These are the measurements behind the docs; see python -m benchmarks --help."""
