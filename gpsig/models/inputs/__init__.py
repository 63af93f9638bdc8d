"""From what users hold to a model's rows, and what is refused on the way."""
