"""The algebra, the priors and the fit of a Gaussian process. Matrices go in and come out: nothing here knows a path."""
