"""Models from Keras 2, as files or as objects, turned into Keras 3 ones."""
