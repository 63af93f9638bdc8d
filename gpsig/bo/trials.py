"""The record of a campaign: every trial under the number that it has for life."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from botorch.utils.multi_objective.pareto import is_non_dominated
from numpy.typing import NDArray
from scipy.stats import rankdata

from gpsig.bo.goals import Goals
from gpsig.bo.limits import TOLERANCE, find_breach
from gpsig.bo.path_format import PathFormat
from gpsig.bo.plans import Trial
from gpsig.bo.space import PathSpace
from gpsig.bo.tables import to_step_columns
from gpsig.runtime.options import check_integer

PENDING, DONE, FAILED, CANCELLED = STATUSES = ("pending", "done", "failed", "cancelled")
OWN_COLUMNS = ("trial", "round", "status", "feasible")

# Distances between two plans, as a part of each range and of each budget.
SAME = TOLERANCE  # what float32 or a CSV file loses
STRAY = 0.02  # of a measured path from the space, within which it counts as inside
CLOSE = 0.051  # of a run from its proposal

FEWEST_LEADERS = 3


class Entry(NamedTuple):
    """One trial."""

    number: int
    status: str
    path: NDArray  # (steps, channels): as it was proposed while it is pending, and afterwards as it was run
    codes: NDArray  # (settings,)
    results: NDArray  # (outcomes,), with NaN for a missing one
    round: int | str | None  # the label that it shares with the trials that were run beside it
    notes: Mapping[str, Any]
    in_space: bool = True  # or no further out than a measurement may stray; the record sets it


@dataclass(frozen=True)
class Trials:
    """Some trials, from the first told to the last. A change makes a new record, so one that fails leaves no trace."""

    space: PathSpace
    goals: Goals
    note_names: list[str]  # the user's own columns
    path_format: PathFormat  # how the paths that are told are read
    entries: Mapping[int, Entry] = field(default_factory=dict)  # by number
    next_number: int = 0  # above that of every trial so far, even if it has been removed
    removed: frozenset[int] = frozenset()

    def __len__(self) -> int:
        return len(self.entries)

    def with_entries(self, entries: Iterable[Entry]) -> Self:
        """The record with these trials added or replaced. One that ends, or gets a new plan, goes to the end."""
        known = dict(self.entries)
        for entry in entries:
            old = known.get(entry.number)
            if old is not None and old.status == PENDING and (entry.status != PENDING or entry.path is not old.path):
                del known[entry.number]
            known[entry.number] = entry._replace(in_space=self._is_inside(entry.path, entry.codes))
        return replace(self, entries=known, next_number=max(self.next_number, max(known, default=-1) + 1))

    def only(self, numbers: Iterable[int]) -> Self:
        """The record of just these trials, in this order."""
        return replace(self, entries={number: self.entries[number] for number in numbers})

    def without(self, numbers: Container[int | None]) -> Self:
        return self.only(number for number in self.entries if number not in numbers)

    def entry(self, number: int) -> Entry:
        """The trial with a number that the user has given."""
        if check_integer("A trial's number", number, least=0) not in self.entries:
            raise ValueError(f"There is no trial {number}. The index of `to_frame` has the trials' numbers.")
        return self.entries[number]

    @property
    def next_round(self) -> int:
        return 1 + max((own.round for own in self.entries.values() if isinstance(own.round, int)), default=-1)

    def column(self, name: str) -> str:
        """What a table calls one of the record's own columns. The user's names come first."""
        is_taken = name in (*self.space.settings, *self.goals.names, *self.note_names)
        return self.column(f"_{name}") if is_taken else name

    @cached_property
    def field_names(self) -> list[str]:
        """Those of all that can be told of a trial, besides its path."""
        return [*self.goals.names, *self.space.settings, *self.note_names, *map(self.column, OWN_COLUMNS)]

    def to_frame(self) -> pd.DataFrame:
        """As `Optimizer.to_frame`, in this record's order."""
        entries = self.entries.values()
        settings = self.space.setting_codes
        rounds = [entry.round for entry in entries]
        columns: dict[str, Any] = {
            self.column("round"): pd.array(rounds, object if any(isinstance(own, str) for own in rounds) else "Int64"),
            self.column("status"): [entry.status for entry in entries],
            # Beside a blank, pandas would turn whole numbers into floats.
            **{name: pd.Series([own.notes.get(name) for own in entries], dtype=object) for name in self.note_names},
            **{name: [settings.values(codes)[name] for codes in self.codes] for name in settings.names},
            **dict(zip(self.goals.names, self.results.T, strict=True)),
            self.column("feasible"): self.feasible,
        }
        table = pd.concat([pd.DataFrame(columns), to_step_columns(self.paths, self.path_format)], axis=1)
        return table.set_axis(pd.Index(self.numbers, name=self.column("trial")))

    # Parts of the record

    @cached_property
    def finished(self) -> Self:
        return self.only(number for number, entry in self.entries.items() if entry.status in (DONE, FAILED))

    @cached_property
    def pending(self) -> Self:
        return self.only(number for number, entry in self.entries.items() if entry.status == PENDING)

    @cached_property
    def by_number(self) -> Self:
        return self.only(sorted(self.entries))

    # Arrays with an entry for each trial

    @cached_property
    def numbers(self) -> NDArray:
        return np.array(list(self.entries), dtype=int)

    @cached_property
    def paths(self) -> NDArray:
        return self._stacked("path", self.space.steps, self.space.channels)

    @cached_property
    def codes(self) -> NDArray:
        return self._stacked("codes", len(self.space.settings))

    @cached_property
    def results(self) -> NDArray:
        return self._stacked("results", len(self.goals.names))

    @cached_property
    def rounds(self) -> NDArray:
        """The position of the first trial of each one's round. A trial with no round is in one of its own."""
        first: dict[object, int] = {}
        labels = enumerate(entry.round for entry in self.entries.values())
        return np.array([own if label is None else first.setdefault(label, own) for own, label in labels], dtype=int)

    @cached_property
    def failed(self) -> NDArray:
        return np.array([entry.status == FAILED for entry in self.entries.values()], dtype=bool)

    @cached_property
    def in_space(self) -> NDArray:
        return np.array([entry.in_space for entry in self.entries.values()], dtype=bool)

    @cached_property
    def feasible(self) -> NDArray:
        """Whether each is in the space and meets the goals, and so may be reported as the best."""
        return self.in_space & self.goals.are_met(self.results)

    def distances(self, path: NDArray, codes: NDArray) -> NDArray:
        """Each one's from a plan, of whose path only the start may be given."""
        return distances(self.space, self.paths[:, : len(path)], self.codes, path, codes)

    def nearest(self, gaps: NDArray) -> int | None:
        """The number of the trial with the least of these distances, if that is close."""
        return int(self.numbers[gaps.argmin()]) if (gaps <= CLOSE).any() else None

    # The best trials

    def best(self) -> Trial:
        """The feasible trial with the best measured objective."""
        if len(self.goals.objectives) > 1:
            raise ValueError(f"No one trial is the best at all of {list(self.goals.objectives)}. Choose from `pareto`.")
        if not self.feasible.any():
            raise ValueError(self.why_none_is_feasible())
        return self.pareto()[0]

    def pareto(self) -> list[Trial]:
        """The feasible trials that no other beats, from the best in the first objective on."""
        positions = np.flatnonzero(self.feasible)
        merits = self.goals.merits(self.results[positions])
        is_unbeaten = is_non_dominated(torch.from_numpy(merits)).numpy()
        return [
            Trial(
                self.paths[position].copy(),
                self.space.setting_codes.values(self.codes[position]),
                dict(zip(self.goals.names, self.results[position].tolist(), strict=True)),
            )
            for position in positions[is_unbeaten][np.argsort(-merits[is_unbeaten, 0], kind="stable")]
        ]

    def leaders(self, results: NDArray) -> NDArray:
        """The Pareto set's positions under these results. If they are few, those of the next best trials join."""
        goals = self.goals
        merits = np.nan_to_num(goals.merits(results), nan=-np.inf)
        is_beaten = ~(self.in_space & goals.are_met(results))
        is_beaten[~is_beaten] = ~is_non_dominated(torch.from_numpy(merits[~is_beaten])).numpy()
        excess = np.maximum(goals.low - results, results - goals.high).clip(0)
        excess_ranks = rankdata(np.nan_to_num(excess, nan=np.inf), method="min", axis=0)[:, goals.is_limited]
        ranking = np.lexsort([-merits[:, 0], excess_ranks.sum(1), is_beaten])  # the last key counts most
        return ranking[: max(FEWEST_LEADERS, np.count_nonzero(~is_beaten))]

    # Limits, and which are broken

    def why_none_is_feasible(self) -> str:
        """A sentence for an error or a warning."""
        candidates = self.in_space & ~self.failed
        if not candidates.any():
            return "No trial inside the space has succeeded yet. `tell` a result first."
        return f"No trial meets the limits yet: {self.goals.complaint(self.results[candidates])}."

    def breach(self, path: NDArray, codes: NDArray) -> str | None:
        """The first limit of the space that a plan breaks, or None if it keeps them all."""
        in_path = find_breach(self.space.limits, self.path_format.channel_names, path)
        return in_path or self.space.setting_codes.breach(codes)

    def inside(self, path: NDArray, codes: NDArray) -> tuple[NDArray, NDArray]:
        """A plan itself if it is in the space, and otherwise one near it that is."""
        if self.breach(path, codes) is None:
            return path, codes
        settings = self.space.setting_codes
        return self.space.from_unit(self.space.to_unit(path)), settings.from_unit(settings.to_unit(codes))

    def _is_inside(self, path: NDArray, codes: NDArray) -> bool:
        least = self.space.min_total
        spends_too_little = path.sum(0) * self.space.dt < least - STRAY * np.abs(least)
        distance = distances(self.space, path, codes, *self.inside(path, codes))
        return bool(distance <= STRAY and not spends_too_little.any())

    def _stacked(self, name: str, *shape: int) -> NDArray:
        return np.array([getattr(entry, name) for entry in self.entries.values()], float).reshape(len(self), *shape)


def read_note_names(notes: Sequence[str], space: PathSpace, goals: Goals) -> list[str]:
    """The option `notes`, checked. No name may stand for two columns."""
    if isinstance(notes, str) or not all(isinstance(name, str) for name in notes):
        raise ValueError(f'notes must be a list of names, such as ["batch"], got {notes!r}.')
    kinds = {"a setting": list(space.settings), "an outcome": goals.names, "a note": notes}
    for (first, own), (second, others) in combinations(kinds.items(), 2):
        for name in set(own) & set(others):
            raise ValueError(f"{name!r} names both {first} and {second}. Rename one.")
    return list(dict.fromkeys(notes))


def distances(space: PathSpace, paths: NDArray, codes: NDArray, other_paths: NDArray, other_codes: NDArray) -> NDArray:
    """The greatest difference between two plans, as a part of a range or of a budget. The arrays broadcast."""
    in_settings = space.setting_codes.distances(codes, other_codes).max(-1, initial=0)
    return np.maximum(space.limits.distances(paths, other_paths), in_settings)
