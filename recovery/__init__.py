"""Fine-tuning, which wins back what compression lost."""
