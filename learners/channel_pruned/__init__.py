"""`channel-pruned` removes whole channels, so that the model is smaller and faster."""
