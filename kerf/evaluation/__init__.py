"""This package says what a model's outputs mean, and how far it is from its teacher."""
