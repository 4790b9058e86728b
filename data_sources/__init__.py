"""Built-in data sets and users' files, with their splits."""
