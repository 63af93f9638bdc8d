"""What the default kernel compares: a few numbers for each view of a path. There is no GP here."""
