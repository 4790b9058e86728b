"""Recovery is the fine-tuning that wins back what compression lost."""
