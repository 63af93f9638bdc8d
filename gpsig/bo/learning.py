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


class GrowingModel:
    """The model of one outcome, fitted again only when that is due.

    Its hyperparameters come from a leading part of the trials whose length depends on those alone, and not on when the
    model was asked for. That is why a loaded optimizer goes on exactly as the saved one would.
    """

    _surrogate: Surrogate
    _belief: Belief

    def __init__(self, domain: Domain, sign: int = 1, *, is_warped: bool = True) -> None:
        self._new_surrogate = partial(Surrogate, domain.region, domain.settings.is_category, sign, is_warped)
        self._fitted_to = self._conditioned_on = torch.empty(0)

    def of(self, rows: Tensor, values: NDArray, rounds: NDArray, device: torch.device) -> Belief | None:
        """The model of `(n, width)` rows, their values and their rounds, once two values differ. A NaN is left out."""
        known = torch.column_stack([rows, torch.from_numpy(values), torch.from_numpy(rounds)])[~np.isnan(values)]
        if len(known[:, -2].unique()) < 2:
            return None
        leading = known[: _count_to_fit(known[:, -2])]
        if not torch.equal(leading, self._fitted_to):
            surrogate = self._new_surrogate().to(device)
            surrogate.fit(*_parts(leading.to(device)))
            self._surrogate = surrogate
            self._fitted_to = leading
        if not torch.equal(known, self._conditioned_on):
            self._belief = self._surrogate.to(device).belief(*_parts(known.to(device)))
            self._conditioned_on = known
        return self._belief


class Beliefs:
    """A model for each outcome, and one of success. Each method takes the finished trials, by their numbers."""

    def __init__(self, domain: Domain, goals: Goals, device: torch.device) -> None:
        self._domain = domain
        self._device = device
        # A warp would make a miss on one side of a target count for more than one on the other.
        kinds = zip(goals.sign.tolist(), np.isnan(goals.target).tolist(), strict=True)
        self._outcomes = [GrowingModel(domain, sign, is_warped=is_warped) for sign, is_warped in kinds]
        self._success = GrowingModel(domain)

    def working_device(self, trials: Trials) -> torch.device:
        """The device that is the faster for so many trials."""
        cells = (len(trials) * self._domain.region.steps) ** 2 / 2
        return self._device if cells > CELLS_WORTH_A_CARD * torch.get_num_threads() else torch.device("cpu")

    def of_outcome(self, trials: Trials, outcome: int, device: torch.device) -> Belief | None:
        """The model of the outcome at this position, on `device`."""
        return self._of(self._outcomes[outcome], trials, trials.results[:, outcome], device)

    def of_success(self, trials: Trials, device: torch.device) -> Belief | None:
        """The model of 0 for a failed trial and 1 for any other, if there have been both."""
        return self._of(self._success, trials, 1.0 - trials.failed, device)

    def _of(self, model: GrowingModel, trials: Trials, values: NDArray, device: torch.device) -> Belief | None:
        rows = self._domain.read(trials.paths, trials.codes)
        belief = model.of(rows, values, trials.rounds, self.working_device(trials))
        return None if belief is None else belief.to(device)


def _parts(observations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return observations[:, :-2], observations[:, -2], observations[:, -1]


def _count_to_fit(values: Tensor) -> int:
    """The last of the counts 1, 2, ..., 10, 11, 13, 15, ... that `values` has reached, or all if those are equal."""
    count = 1
    while math.ceil(count * REFIT_GROWTH) <= len(values):
        count = math.ceil(count * REFIT_GROWTH)
    all_equal = len(values[:count].unique()) == 1
    return len(values) if all_equal else count
