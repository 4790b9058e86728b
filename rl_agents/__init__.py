"""The searches. Nothing here knows a compression method."""
