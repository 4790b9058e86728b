"""This package finds which channels of a graph must go together, and cuts them out."""
