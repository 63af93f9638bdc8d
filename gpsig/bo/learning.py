"""The models of a campaign's outcomes, kept up to date as its trials come in."""

import math
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpsig.bo.belief import Belief
from gpsig.bo.domain import Domain
from gpsig.bo.goals import Goals
from gpsig.bo.surrogate import Surrogate
from gpsig.bo.trials import Trials

REFIT_GROWTH = 1.1  # hyperparameters are learned anew each time the trials have grown by this factor

# A fit and a climb are many small steps in turn, each slower on a card than on the CPU. They go to a card only once
# the trials' Gram has this many cells for each of the CPU's threads.
CELLS_WORTH_A_CARD = 2**22


def can_be_modelled(values: NDArray) -> bool:
    """Whether two of the values that are not NaN differ. Until then a model has nothing to learn."""
    return len(np.unique(values[~np.isnan(values)])) > 1


class GrowingModel:
    """The model of a list of rows that only grows, and of their values, of which some may come late.

    Its hyperparameters come from a leading part of the list whose length depends on the list alone, and not on when
    the model was asked for. That is why a loaded optimizer goes on exactly as the saved one would.
    """

    _surrogate: Surrogate
    _belief: Belief

    def __init__(self, domain: Domain, sign: int = 1, cautious: bool = False) -> None:
        region = domain.region
        self._new_surrogate = partial(
            Surrogate, region.steps, region.channels, domain.settings.is_category, sign, cautious
        )
        # Each is a list of (position, value).
        self._fitted_to: list[tuple[int, float]] = []
        self._conditioned_on: list[tuple[int, float]] = []

    def of(self, rows: Tensor, values: NDArray) -> Belief | None:
        """The model of `(n, width)` rows and their `(n,)` values, if there can be one. A NaN is left out."""
        if not can_be_modelled(values):
            return None
        is_known = ~np.isnan(values)
        rows = rows[is_known]
        known = rows.new_tensor(values[is_known])
        count = _count_to_fit(known)
        observations = list(zip(np.flatnonzero(is_known).tolist(), values[is_known].tolist(), strict=True))
        if observations[:count] != self._fitted_to:
            surrogate = self._new_surrogate()
            surrogate.to(rows.device).fit(rows[:count], known[:count])
            self._surrogate = surrogate
            self._fitted_to = observations[:count]
        if observations != self._conditioned_on:
            self._belief = self._surrogate.to(rows.device).belief(rows, known)
            self._conditioned_on = observations
        return self._belief


class Beliefs:
    """A model for each outcome, and one of success. Each call's trials must extend those of the last."""

    def __init__(self, domain: Domain, goals: Goals, device: torch.device, cautious: bool) -> None:
        self._domain = domain
        self._device = device
        wants_low = ~goals.is_objective & np.isinf(goals.low) & np.isfinite(goals.high)
        self._outcomes = [GrowingModel(domain, -1 if is_low_good else 1, cautious) for is_low_good in wants_low]
        self._success = GrowingModel(domain)

    def working_device(self, trials: Trials) -> torch.device:
        """The device that is the faster for so many trials."""
        cells = (len(trials) * self._domain.region.steps) ** 2 / 2
        return self._device if cells > CELLS_WORTH_A_CARD * torch.get_num_threads() else torch.device("cpu")

    def of_outcome(self, trials: Trials, outcome: int, device: torch.device) -> Belief | None:
        """The model of the outcome at this position, on `device`."""
        return _on(device, self._outcomes[outcome].of(self._rows(trials), trials.results[:, outcome]))

    def of_success(self, trials: Trials, device: torch.device) -> Belief | None:
        """The model of 1 for a complete trial and 0 for a lost one, if there have been both."""
        successes = np.where(trials.goals.are_complete(trials.results), 1.0, np.where(trials.lost, 0.0, np.nan))
        return _on(device, self._success.of(self._rows(trials), successes))

    def _rows(self, trials: Trials) -> Tensor:
        return self._domain.read(trials.paths, trials.codes).to(self.working_device(trials))


def _on(device: torch.device, belief: Belief | None) -> Belief | None:
    return None if belief is None else belief.to(device)


def _count_to_fit(values: Tensor) -> int:
    """The last of the counts 1, 2, ..., 10, 11, 13, 15, ... that `values` has reached, or all if those are equal."""
    count = 1
    while math.ceil(count * REFIT_GROWTH) <= len(values):
        count = math.ceil(count * REFIT_GROWTH)
    all_equal = len(values[:count].unique()) == 1
    return len(values) if all_equal else count
