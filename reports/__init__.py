"""A run's figures, for people and for programs."""
