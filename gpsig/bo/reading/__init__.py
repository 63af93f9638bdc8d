"""What users tell an optimizer: paths of one known shape, named values, and the table of a whole campaign."""
