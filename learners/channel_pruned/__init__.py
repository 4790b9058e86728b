"""`channel-pruned`: remove whole channels, so that the model is smaller and faster."""
