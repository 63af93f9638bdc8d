"""Plumbing that knows nothing of paths: memory, threads, compilation and option checks."""
