"""This package builds and loads models, and reads and rewrites their graphs."""
