"""The closed-form refit has three parts: statistics, the refitter and the solvers."""
