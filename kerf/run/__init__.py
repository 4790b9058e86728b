"""A run's folder, its report and its result are written here, and resumed from."""
