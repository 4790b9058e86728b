"""The closed-form refit: calibration statistics, the block walker and the solvers."""
