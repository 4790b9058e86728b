"""These are the searches. Nothing here knows a compression method."""
