"""The GP that predicts at every step of a path."""
