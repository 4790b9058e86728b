"""Turns a float .tflite file whose weights lie on grids into an integer one, rounding none."""
