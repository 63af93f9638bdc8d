"""Sorting held-out paths into *strata* by how hard they are to predict, so that each can be calibrated apart.

The GP has one noise for all paths. Where most are trivial, as nearly idle ones are, its standard deviations are too
small for the rest, and do not show which those are. The errors of a path's neighbours do.
"""

import torch
from torch import Tensor

from gpsig.data.relatives import Relatives

NEIGHBOURS = 16  # whose errors judge a path
CANDIDATES = 128  # nearest paths, among which each output finds those with a target
PATHS_AT_ONCE = 512
TYPICAL_QUANTILE = 0.75  # of the sizes of some errors

LEAST_PATHS = 10  # in a stratum
BAND_RATIO = 3  # between the greatest and the least difficulty in a band
LEAST_CONTRAST = 2  # a band starts a stratum if its own errors are so many times smaller than the last stratum's


def find_strata(errors: Tensor, likeness: Tensor, relatives: Relatives | None) -> Tensor:
    """`(n, outputs)`: the number of each path's stratum, from 0 for the hardest. Most data is all in that one.

    Args:
        errors: `(n, outputs)`, for held-out paths, with NaN where there is no target.
        likeness: `(n, n)`, which is greatest between the nearest.
        relatives: Among them.
    """
    candidates, is_unrelated = _nearest_unrelated(likeness, relatives)
    each_output = []
    for sizes in errors.abs().T:
        # A path is judged without its own error and its relatives', as a new path must be.
        can_judge = is_unrelated & ~sizes[candidates].isnan()
        is_neighbour = can_judge & (can_judge.cumsum(1) <= NEIGHBOURS)
        difficulty = sizes[candidates].where(is_neighbour, torch.nan).nanquantile(TYPICAL_QUANTILE, dim=1)
        each_output.append(_strata_of_output(sizes, difficulty))
    return torch.stack(each_output, dim=1)


def _nearest_unrelated(likeness: Tensor, relatives: Relatives | None) -> tuple[Tensor, Tensor]:
    """`(n, at most CANDIDATES)` positions, nearest first, and whether each is unrelated, as all are if enough are."""
    everyone = torch.arange(len(likeness))
    if relatives is None:
        relatives = Relatives.from_groups(everyone)
    found = []
    for some in everyone.split(PATHS_AT_ONCE):
        nearness = likeness[some].cpu().masked_fill(relatives.of_each(some), -torch.inf)
        found.append(nearness.topk(min(CANDIDATES, len(everyone)), dim=1))
    nearness, positions = map(torch.cat, zip(*found, strict=True))
    return positions, nearness.isfinite()


def _strata_of_output(sizes: Tensor, difficulty: Tensor) -> Tensor:
    """Go down the bands of difficulty. Each joins the last stratum, unless its paths' own errors bear it out."""
    strata = torch.zeros(len(sizes), dtype=torch.int64)
    is_known = ~sizes.isnan()
    is_left = ~difficulty.isnan()
    while (is_left & is_known).sum() >= LEAST_PATHS:
        greatest = difficulty[is_left & is_known].topk(LEAST_PATHS).values
        is_in_band = is_left & (difficulty >= greatest.min() / BAND_RATIO)
        of_last_stratum = sizes[~is_left & (strata == strata.max())]
        if LEAST_CONTRAST * _typical(sizes[is_in_band]) < _typical(of_last_stratum):
            strata[is_left] += 1
        is_left &= ~is_in_band
    return strata


def _typical(sizes: Tensor) -> float:
    """It is 0 for too few to make a stratum, so that no band is taken to be easier than those."""
    sizes = sizes[~sizes.isnan()]
    return float(sizes.quantile(TYPICAL_QUANTILE)) if len(sizes) >= LEAST_PATHS else 0.0
