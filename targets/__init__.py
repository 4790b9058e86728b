"""The files that a run writes. Each exporter loads what it wrote."""
