"""`auto`: widths, sparsities and bits, chosen together."""
