"""Which recorded trial, if any, each told row is of. Assays come late, and a sheet that has grown is told again."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpsig.bo.matching import are_equal
from gpsig.bo.trials import Trials


class Row(NamedTuple):
    """One plan that is told, with its results.

    Attributes:
        name: What follows the word "path" in a message.
        number: Its entry under "trial" in a table like `to_frame`'s, if it has one.
        path: `(steps, channels)`.
        codes: `(settings,)`.
        outcomes: `(outcomes,)`, with NaN for a missing one.
    """

    name: str
    number: object
    path: NDArray
    codes: NDArray
    outcomes: NDArray


class Candidates(NamedTuple):
    """The recorded trials that a row may be of, by its plan.

    Attributes:
        positions: Those of the trials.
        is_numbered: Whether the row has the number of the one trial, as well as its plan.
        is_certain: Whether the row is known to be no new run of their plan.
        is_exact: Whether they have the row's very plan, and not one that differs as rounding would.
        may_answer: Whether the row may as well answer a pending proposal.
    """

    positions: NDArray
    is_numbered: bool = False
    is_certain: bool = False
    is_exact: bool = True
    may_answer: bool = False


class Recognition:
    """Pairs the rows of one `tell` with recorded trials, the surest pairs first.

    Args:
        trials: The record.
        rows: What is told.
        repeats: As in `Optimizer.tell`.

    Attributes:
        results: The record's, with the gaps that the rows fill.
        owners: The trial of each row that has one, by their positions.
        doubtful: The rows among those that only restate their trial, and so may also be exact repeats of it.
    """

    def __init__(self, trials: Trials, rows: list[Row], repeats: bool | None) -> None:
        self._trials = trials
        self.results = trials.results.copy()
        self.owners: dict[int, int] = {}
        self.doubtful: list[int] = []
        if repeats:
            return
        candidates = [_find_candidates(trials, row, repeats) for row in rows]
        for rule in (self._numbered, self._restated_whole, self._completed, self._restated_in_part, self._left_over):
            taken = list(self.owners.values())
            for index, (row, own) in enumerate(zip(rows, candidates, strict=True)):
                if index in self.owners or len(own.positions) == 0:
                    continue
                # Two rows of a sheet are two trials, but several late outcomes may be of one.
                excluded = taken if rule == self._completed else list(self.owners.values())
                position = rule(row, own, np.setdiff1d(own.positions, excluded))
                if position is None:
                    continue
                self.owners[index] = position
                has_added = self._fill(position, row)
                if not (has_added or own.is_certain or repeats is False):
                    self.doubtful.append(index)

    def _numbered(self, row: Row, own: Candidates, free: NDArray) -> int | None:
        return _first(own.positions) if own.is_numbered else None

    def _restated_whole(self, row: Row, own: Candidates, free: NDArray) -> int | None:
        known = self.results[free]
        is_same = are_equal(row.outcomes, known) | (np.isnan(row.outcomes) & np.isnan(known))
        return None if own.may_answer else _first(free[is_same.all(1)])

    def _completed(self, row: Row, own: Candidates, free: NDArray) -> int | None:
        """The trial, not a failed one, to whose outcomes the row adds without contradicting any."""
        is_added_to = (~np.isnan(row.outcomes) & np.isnan(self.results[free])).any(1)
        waiting = free[is_added_to & ~self._conflicts(row, free).any(1) & ~self._trials.failed[free]]
        may_be_new = own.may_answer and not own.is_exact
        if len(waiting) == 0 or (len(waiting) == 1 and not may_be_new):
            return _first(waiting)
        # The one that is meant has had all its outcomes told again.
        is_confirmed = are_equal(row.outcomes, self.results[waiting])
        is_restated = (is_confirmed | np.isnan(self.results[waiting])).all(1)
        if is_restated.any():
            return int(waiting[is_restated][is_confirmed[is_restated].sum(1).argmax()])
        rival = ", or may answer a pending proposal" if may_be_new else ""
        raise ValueError(
            f"Path {row.name} may complete any of the trials {waiting.tolist()}{rival}. To say which trial is meant, "
            "tell the outcomes that it already has too. For a new trial, pass repeats=True."
        )

    def _restated_in_part(self, row: Row, own: Candidates, free: NDArray) -> int | None:
        is_given = ~np.isnan(row.outcomes)
        if own.may_answer or not is_given.any():
            return None
        return _first(free[are_equal(row.outcomes, self.results[free])[:, is_given].all(1)])

    def _left_over(self, row: Row, own: Candidates, free: NDArray) -> int | None:
        """A row that is no new run is of a trial that had no result, or else contradicts one."""
        return _first(free[self._conflicts(row, free).any(1).argsort(kind="stable")]) if own.is_certain else None

    def _conflicts(self, row: Row, positions: NDArray | int) -> NDArray:
        """Outcome by outcome, whether the row and each trial have different values."""
        known = self.results[positions]
        return ~np.isnan(row.outcomes) & ~np.isnan(known) & ~are_equal(row.outcomes, known)

    def _fill(self, position: int, row: Row) -> bool:
        """Fill a trial's gaps from its row, and say whether there were any to fill."""
        known = self.results[position]
        conflicts = self._conflicts(row, position)
        if conflicts.any():
            outcome = conflicts.argmax()
            name = self._trials.goals.names[outcome]
            told = float(row.outcomes[outcome])
            correction = {name: told} if self._trials.goals.is_named else told
            raise ValueError(
                f"Path {row.name} is trial {position}, whose {name} is {known[outcome]}, not {told}. To change that, "
                f"call correct({position}, {correction}). If it is a new run, tell it by itself with repeats=True."
            )
        is_added = np.isnan(known) & ~np.isnan(row.outcomes)
        self.results[position, is_added] = row.outcomes[is_added]
        return bool(is_added.any())


def _find_candidates(trials: Trials, row: Row, repeats: bool | None) -> Candidates:
    same = trials.runs_of(row.path, row.codes)
    has_number = np.array([number in {row.number} for number in range(len(trials))], dtype=bool)
    if has_number[same].any():
        return Candidates(np.flatnonzero(has_number), is_numbered=True, is_certain=True)
    if len(same) and repeats is False:
        return Candidates(same, is_certain=True)
    if trials.is_pending(row.path, row.codes):
        return Candidates(same[:0])
    may_answer = len(trials.answered_by(row.path, row.codes)) > 0
    if len(same):
        return Candidates(same, may_answer=may_answer)
    # A proposal has two forms, as asked and as run. Earlier experiments that lie close together are just that.
    alike = trials.runs_like(row.path, row.codes, among=np.flatnonzero(trials.was_asked | has_number))
    return Candidates(alike, is_exact=False, may_answer=may_answer)


def _first(positions: NDArray) -> int | None:
    return int(positions[0]) if len(positions) else None
