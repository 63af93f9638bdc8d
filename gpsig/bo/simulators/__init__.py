"""What `gpsig.bo.problems` runs. The optimiser itself uses none of it."""
