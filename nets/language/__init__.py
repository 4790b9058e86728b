"""A causal language model is rebuilt from a few kinds of layer, which a cache can serve."""
