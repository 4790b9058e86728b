"""These small modules import nothing else of Kerf."""
