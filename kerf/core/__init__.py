"""These types are the vocabulary that every other folder shares."""
