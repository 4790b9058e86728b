"""The stages of the pipeline. They wrap the algorithms with resuming and with the workers."""
