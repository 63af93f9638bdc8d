"""The views' names, and where their numbers lie in a path's description."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpsig.views.curves import CURVE_VIEWS, LAST_POINT, QUARTERS
from gpsig.views.patterns import BANKS, PATTERN_VIEWS
from gpsig.views.series import BANDS, SPECTRUM

PATH = "path"  # the view that the signature kernel has
# Names that stand for one view or for several. A forecast starts from the last point, so the ending brings that along.
SYNONYMS = {"outline": [PATH, "profile"], "shape outline": ["shape"], "ending": ["ending", LAST_POINT]}
NAMES = (PATH, *CURVE_VIEWS, SPECTRUM, *PATTERN_VIEWS)

# The models' views have a gradient in the path. The estimators need none, and add those that pay for their time.
MODEL_VIEWS = (PATH, *CURVE_VIEWS)
_OF_SERIES = (
    *(SPECTRUM, "running energy", "shape counts", "shape slope counts"),
    *("shape energy", "shape slope energy", "shape closeness", "shape wins"),
)
# A real target can depend on just how large a response is, and on where.
REGRESSOR_VIEWS = (*MODEL_VIEWS, *_OF_SERIES, "running peaks", "coarse slope energy")
CLASSIFIER_VIEWS = (
    *(PATH, "profile", "slopes", "shape", "ending", LAST_POINT, "quantiles", "peaks", "roughness", "size", "sampling"),
    *_OF_SERIES,
)

MOST_GROUPS = 16  # of channels; where there are more channels, several share a group


class Family(NamedTuple):
    """Views whose numbers come in the same groups. They lie as `(groups, numbers of one view after another)`."""

    names: list[str]
    sizes: list[int]  # how many numbers each view has in a group
    groups: int  # those of channels, or else the patterns' time scales
    channels_in_group: int  # how many channels' numbers lie side by side in a group, or 0 for patterns

    @property
    def width(self) -> int:
        return self.groups * sum(self.sizes)


def families_of(names: Sequence[str], channels: int) -> tuple[Family, Family]:
    """The views that have numbers for each of so many channels, and the views of patterns. Either may have none."""
    numbers = {name: view.numbers for name, view in CURVE_VIEWS.items()} | {SPECTRUM: BANDS}
    of_channels = [name for name in numbers if name in names]
    of_patterns = [name for name in PATTERN_VIEWS if name in names]
    in_group = math.ceil(channels / MOST_GROUPS)
    groups = math.ceil(channels / in_group)
    return (
        Family(of_channels, [numbers[name] * in_group for name in of_channels], groups, in_group),
        Family(of_patterns, [PATTERN_VIEWS[name].numbers for name in of_patterns], BANKS, 0),
    )


def header_widths(families: Sequence[Family]) -> list[int]:
    """How many numbers a description has of each kind, in their order.

    They are how far the path falls short and each view's excess; how unknown the path is, and each view of each group
    of channels; how unknown each quarter of each such group is; and the views' own.
    """
    views = sum(len(family.names) for family in families)
    parts = sum(len(family.names) * family.groups for family in families if family.channels_in_group)
    return [1 + views, 1 + parts, QUARTERS * families[0].groups, sum(family.width for family in families)]


def points_in_header(families: Sequence[Family], channels: int) -> int:
    """How many points of so many channels hold them all."""
    return math.ceil(sum(header_widths(families)) / channels)


def check_view_names(views: Iterable[str]) -> list[str]:
    """The views' names, once each."""
    if isinstance(views, str):
        raise ValueError(f"views must be a list of names, not one text. Pass views=[{views!r}].")
    if not isinstance(views, Iterable):
        raise ValueError(f"views must be a list of names, got {views!r}.")
    names = list(dict.fromkeys(each for name in map(str, views) for each in SYNONYMS.get(name, [name])))
    if not names:
        raise ValueError("views must be a list of at least one name, but it is empty. Pass None for the defaults.")
    for name in names:
        if name not in NAMES:
            raise ValueError(f"views must be a list of some of {list(NAMES)}, but it holds {name!r}.")
    return names
