"""The closed-form refit has three parts: statistics, the block walker and the solvers."""
