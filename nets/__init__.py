"""Built-in nets, loading models, and reading and rewriting their graphs."""
