"""The pipeline's stages wrap the algorithms with resuming and with the workers."""
