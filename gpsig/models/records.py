"""What a `state_dict` records of the model that it came from, so that it is not loaded over other columns or data.

The record is made of tensors, as hosts expect of every entry. States from release 0.1.0 have none.
"""

import json
from collections.abc import Hashable, Iterable, Mapping, Sequence

import pandas as pd
import torch
from torch import Tensor

from gpsig.data.columns import are_text
from gpsig.data.schema import TIME_FORMS
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.options import ModelOptions

LAYOUT = "made_for.layout"
DATA = "made_for.data"
CLOCK_STOPS_EARLY = "made_for.clock_stops_early"
CHECKED = (LAYOUT, DATA)
ALL_ENTRIES = (*CHECKED, CLOCK_STOPS_EARLY)

DATA_TOLERANCE = 1e-5  # relative, which lets the data have been rounded to float32
TIMES = "the times"
LENGTH = "the signature kernel's points"
TAKE_ANYWAY = "To take its values all the same, call load_state_dict(state, strict=False)."

Layout = Mapping[str, object]


def layout_of(
    row_format: RowFormat,
    options: ModelOptions,
    target_names: Sequence[Hashable] | None,
    classes: Sequence[Hashable] | None,
) -> Layout:
    """What gives each of a model's parameters its meaning, by the name that a message gives it. None is unknown."""
    schema = row_format.schema
    covariates = row_format.covariates
    return {
        "the paths' columns": schema.column_names if are_text(schema.column_names) else None,
        "the paths' steps": schema.step_names if are_text(schema.step_names) else None,
        TIMES: "absent" if schema.dated is None else TIME_FORMS[schema.dated],
        "the covariates": None if covariates is None else covariates.names,
        "the categories": None if covariates is None else [_spelled(labels) for labels in covariates.categories],
        "the targets' columns": target_names,
        "the classes": _spelled(classes),
        "the order and the depth": f"{options.order} and {options.depth}" if options.covar_module is None else None,
    } | ({} if options.length is None else {LENGTH: options.length})


def layout_entry(layout: Layout) -> Tensor:
    """The layout as bytes of JSON."""
    return torch.tensor(list(json.dumps(layout).encode()), dtype=torch.uint8, device="cpu")


def read_layout(entry: Tensor) -> dict[str, object]:
    """Undo `layout_entry`."""
    return json.loads(bytes(entry.byte().tolist()))


def check_layout(entry: Tensor, layout: Layout, *, packed: bool) -> None:
    """Refuse a state whose parameters would be put to other columns, categories or classes."""
    stored = read_layout(entry)
    if packed:  # such rows do not say whether their first channel is a time
        del stored[TIMES]
    for name, here in layout.items():
        there = stored.get(name)
        if there is not None and here is not None and there != here:
            raise ValueError(
                f"This state is from a model in which {name} were {there}, and here they are {here}. Give them as "
                f"they were then, or keep whole models with save and load. {TAKE_ANYWAY}"
            )


class Observed:
    """The observations that a model's predictions depend on, and that its state does not hold.

    Args:
        row_format: The model's.
        parts: Pairs of `(n, width)` rows and their `(n, outputs)` targets.
    """

    def __init__(self, row_format: RowFormat, parts: Iterable[tuple[Tensor, Tensor]]) -> None:
        parts = [(rows.detach().double(), targets.detach().double()) for rows, targets in parts]
        self._traits = [_traits(*row_format.split(rows)) for rows, _ in parts]
        self._targets = [targets for _, targets in parts]
        self._count = sum(map(len, self._targets))

    def entry(self) -> Tensor:
        """Their number, and then sums that depend neither on their order nor on their padding."""
        count = torch.tensor([self._count], dtype=torch.float64, device="cpu")
        return torch.cat([count, self._sums(self._count)[0]]) if self._count else count

    def check(self, entry: Tensor) -> None:
        """Refuse a state unless these are its observations, or begin with those."""
        count = int(entry[0])
        if count == 0 or (count <= self._count and self._has_sums(entry[1:].cpu(), count)):
            return
        raise ValueError(
            f"This state is from a model that had observed {count:,} paths, and this model's {self._count:,} do not "
            "begin with the same paths and targets. A state holds no data, so this model would predict otherwise. "
            f"To keep a model whole, use save and load. {TAKE_ANYWAY}"
        )

    def _has_sums(self, stored: Tensor, count: int) -> bool:
        sums, sizes = self._sums(count)
        return stored.shape == sums.shape and bool(((stored - sums).abs() <= DATA_TOLERANCE * sizes).all())

    def _sums(self, count: int) -> tuple[Tensor, Tensor]:
        """Sums of products over the first observations, and the same sums of absolute values."""
        targets = torch.cat(self._targets)[:count]
        ones = torch.ones_like(targets[:, :1])
        weights = torch.cat([ones, (targets - targets.nanmean(0)).nan_to_num()], dim=1).T
        values = torch.cat([torch.cat(self._traits)[:count], targets.nan_to_num()], dim=1)
        return (weights @ values).flatten().cpu(), (weights.abs() @ values.abs()).flatten().cpu()


def _traits(points: Tensor, covariates: Tensor | None) -> Tensor:
    """`(n, traits)`: a few numbers that tell `(n, length, channels)` paths apart, however they are padded."""
    increments = points.diff(dim=-2)
    weights = torch.arange(increments.shape[-2], device=points.device, dtype=points.dtype).cos()
    traits = [points[:, 0], increments.abs().sum(-2), weights @ increments]
    return torch.cat(traits if covariates is None else [*traits, covariates], dim=1)


def _spelled(labels: Sequence[Hashable] | None) -> list[str] | None:
    # Through pandas, dates and durations print alike whatever container they came in.
    return None if labels is None else [str(label) for label in pd.Series(labels).tolist()]
