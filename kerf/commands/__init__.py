"""The commands that measure a model rather than write one compressed copy of it."""
