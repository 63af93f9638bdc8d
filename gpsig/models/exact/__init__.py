"""The exact model and its training."""
