"""`auto` chooses widths, sparsities and bits together."""
