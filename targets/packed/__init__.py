"""model.kerf: the architecture and the entropy-coded weights. docs/packed.md is its format."""
