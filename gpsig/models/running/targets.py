"""A running model's targets, and the prefixes that it is trained on."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpsig.data.arrays import as_pandas
from gpsig.data.collecting import Layout, collect
from gpsig.data.paths import RaggedPaths
from gpsig.data.reading import PathData
from gpsig.data.tables import is_long
from gpsig.data.typing import Numbers, PathsLike

GOLDEN = (math.sqrt(5) - 1) / 2  # whose multiples spread evenly between 0 and 1


def read_running_targets(targets: Numbers | PathsLike, reading: PathData, time_name: str | None) -> Tensor:
    """`(all points,)`: what each prefix is to predict, or NaN. A final outcome is that of all its path's prefixes."""
    paths = reading.paths
    targets = as_pandas(targets)
    if _are_final(targets):
        return reading.targets(targets, allow_missing=False).values.flatten().to(paths.points)[paths.owners()]
    named_time = time_name if is_long(targets) and time_name in targets.index.names else None
    found = collect(targets, Layout(named_time, timed=True))
    reading.ids.check_count(len(paths), len(found.paths), "series of targets")
    if found.paths.channels != 1:
        raise ValueError(f"The targets have {found.paths.channels} values at each point. Make a model for each.")
    own = found.paths
    if found.ids.values is not None:
        index = pd.Index(found.ids.values, name="id" if found.ids.certain else None, tupleize_cols=False)
        own = own[torch.tensor(reading.ids.align(pd.Series(range(len(own)), index), "targets").to_numpy())]

    is_beyond = own.steps() >= paths.lengths.to(own.points.device)[own.owners()]
    is_misfit = own.lengths < paths.lengths
    is_misfit[own.owners()[is_beyond & ~own.points[:, 0].isnan()].cpu()] = True
    for path in is_misfit.nonzero()[:1, 0].tolist():
        raise ValueError(
            f"Path {reading.ids.name(path)} has {int(paths.lengths[path])} points, and {int(own.lengths[path])} "
            "targets. Give one outcome for each path, or a value for each point, with NaN where there is none."
        )
    values = own.prefixes(paths.lengths).points[:, 0]
    if values.isinf().any() or values.isnan().all():
        raise ValueError("The targets must be finite or missing, and not all missing.")
    return values.to(paths.points.device)


def choose_prefixes(paths: RaggedPaths, targets: Tensor, most: int) -> Tensor:
    """The last points of about `most` prefixes that have a target, as positions among all points, on the CPU.

    Every path has the same share, spread over its length from its own offset, and ending in its last target.
    Half of the paths give their first too.
    """
    has_target = ~targets.isnan().cpu()
    candidates = has_target.nonzero()[:, 0]
    if len(candidates) <= most:
        return candidates
    counts = paths.owners().cpu()[has_target].bincount()
    counts = counts[counts > 0]
    each = max(2, most // len(counts))
    offsets = (torch.arange(len(counts), device="cpu") * GOLDEN % 1)[:, None]
    fractions = ((torch.arange(each, device="cpu") + offsets - 0.5) / (each - 1.5)).clamp(0, 1)
    within = (fractions * (counts[:, None] - 1)).round().long()
    return candidates[(within + (counts.cumsum(0) - counts)[:, None]).unique()]


def _are_final(targets: Any) -> bool:
    if is_long(targets):
        return False
    if getattr(targets, "ndim", 1) > 1:
        return np.shape(targets)[1:] == (1,)
    return all(np.ndim(each) == 0 for each in targets)
