"""The classes that both models inherit, each of which adds one ability to the one before."""
