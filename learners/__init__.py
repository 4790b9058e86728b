"""Each learner is one compression method."""
