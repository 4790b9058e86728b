"""These scripts make the agent that Kerf ships. docs/search.md says how to run them."""
