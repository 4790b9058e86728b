"""A float .tflite file whose weights lie on grids becomes an integer one, with none rounded."""
