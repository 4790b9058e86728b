"""Small leaves that import nothing else of Kerf."""
