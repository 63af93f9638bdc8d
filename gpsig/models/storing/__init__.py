"""Plain stand-ins for a model's parts and data, which files and states hold."""
