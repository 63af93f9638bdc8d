"""Conditioning, covariances and distributions, on a kernel's values alone. Nothing here knows a model."""
