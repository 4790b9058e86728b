"""This package turns Keras 2 models, as files or as objects, into Keras 3 ones."""
