"""What a model's outputs mean, and how far a compressed model is from its teacher."""
