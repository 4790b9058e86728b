"""The settings of a run are declared, read from flags and checked here."""
