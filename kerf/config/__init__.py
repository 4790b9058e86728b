"""The settings of a run: how they are declared, read from flags and checked."""
