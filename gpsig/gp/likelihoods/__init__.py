"""The models' default likelihoods, for real targets and for classes."""
