"""These commands measure a model, rather than write one compressed copy of it."""
