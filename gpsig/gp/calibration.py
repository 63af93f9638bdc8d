"""The one factor by which a GP's variances are raised, so that its intervals hold for new paths.

The hyperparameters have seen every target, so held-out errors are smaller than new ones will be, by a share of about
the number of hyperparameters over that of independent paths.
"""

# Of one kernel. That is more than it has, since new paths also reach beyond the few seen.
EFFECTIVE_PARAMETERS = 15


def optimism(independent_paths: float, kernels: int = 1, moved: float = 0) -> float:
    """New squared errors over held-out ones, for a model of so many `kernels` with a few hyperparameters each.

    `moved` is the sum of squares of any further hyperparameters, which have standard normal priors. That counts those
    that the targets have decided, and each counts twice, as in Akaike's criterion.
    """
    return 1 + (kernels * EFFECTIVE_PARAMETERS + 2 * moved) / independent_paths
