"""The optimiser's fitted model, as a BoTorch model in the user's own units."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import Posterior, PosteriorList, TransformedPosterior
from numpy.typing import NDArray
from scipy.stats import norm
from torch import Tensor, nn
from torch.nn.functional import pad

from gpsig.bo.belief import Belief
from gpsig.bo.domain import Grid
from gpsig.bo.kernel import NEW_ROUND, NO_ROUND
from gpsig.bo.path_format import PathFormat
from gpsig.bo.plans import PlansLike, Prediction, read_plans
from gpsig.bo.space import PathSpace
from gpsig.bo.tables import RecordsLike
from gpsig.bo.warp import Warp

QUADRATURE_POINTS = 64
ROWS_AT_ONCE = 1024


class OutcomeModel(Model):
    """What an optimizer has learned: a BoTorch model from plans to outcomes, both in their own units.

    Each outcome is a rising function of an independent GP. So it is not Gaussian, and goes with BoTorch's sampled
    acquisition functions. Take it from `Optimizer.model`.

    Args:
        space: The plans.
        path_format: How tables of paths are read.
        beliefs: The GP and the warp of each outcome.

    Attributes:
        names: The outcomes, in the order of the posterior's last axis.
        gps: Their `ExactPathGP`s, of warped outcomes on scaled plans and their rounds.

    Examples:
        >>> from gpsig.bo import Optimizer, PathSpace
        >>> optimizer = Optimizer(PathSpace([(0, 10)], steps=2))
        >>> paths = optimizer.space.sample(20)
        >>> optimizer.tell(paths, 100 + paths.sum((1, 2)))
        >>> model = optimizer.model
        >>> round(model.posterior(model.pack([4, 6])).mean.item())
        110
    """

    def __init__(self, space: PathSpace, path_format: PathFormat, beliefs: dict[str, Belief]) -> None:
        super().__init__()
        self.names = list(beliefs)
        self.gps = nn.ModuleList(belief.as_model() for belief in beliefs.values())
        self._warps = [belief.warp for belief in beliefs.values()]
        self._space = space
        self._path_format = path_format
        self._grid = Grid(space.limits)

    @property
    def num_outputs(self) -> int:
        """The number of outcomes."""
        return len(self.names)

    @property
    def batch_shape(self) -> torch.Size:
        """Empty, since this is one model."""
        return torch.Size()

    def pack(self, plans: PlansLike, settings: RecordsLike | None = None) -> Tensor:
        """Make the rows that `posterior` takes.

        Args:
            plans: One plan or several, in any form that `Optimizer.tell` takes.
            settings: Their settings, if they are bare paths.

        Returns:
            `(n, steps * channels + settings)`: each path step by step, then its settings. A category is its position.

        Examples:
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 9)], steps=2, settings={"strain": ["A", "B"]}))
            >>> optimizer.tell([[0, 0], [9, 9]], [0, 1], settings={"strain": "A"})
            >>> optimizer.model.pack([3, 4], {"strain": "B"}).tolist()
            [[3.0, 4.0, 1.0]]
        """
        paths, codes = read_plans(plans, settings, self._path_format, self._space.setting_codes)
        paths = paths.reshape(len(codes), self._space.steps * self._space.channels)
        return torch.from_numpy(np.column_stack([paths, codes]))

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The joint posterior. Its samples, mean and variance can be differentiated with respect to `X`.

        Args:
            X: `(..., q, width)` rows, as `pack` makes them.
            output_indices: The outcomes to keep. By default, all.
            observation_noise: Whether to add the learned noise, with the effect of one new round.
            posterior_transform: Applied to the result.

        Returns:
            A posterior over `(..., q, outcomes)` values.
        """
        if not isinstance(observation_noise, bool):
            raise TypeError("observation_noise must be True or False, since the noise is not Gaussian in these units.")
        rows = pad(self._unit_rows(X), (0, 1), value=NEW_ROUND if observation_noise else NO_ROUND)
        posteriors: list[Posterior] = []
        for position in output_indices or range(self.num_outputs):
            model: Any = self.gps[position]
            warp = self._warps[position]
            posteriors.append(
                TransformedPosterior(
                    model.posterior(rows.to(model.target_scale), observation_noise=observation_noise),
                    sample_transform=warp.undo,
                    mean_transform=partial(_mean, warp),
                    variance_transform=partial(_variance, warp),
                )
            )
        posterior = posteriors[0] if len(posteriors) == 1 else PosteriorList(*posteriors)
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)

    def _unit_rows(self, rows: Tensor) -> Tensor:
        space = self._space
        settings = space.setting_codes
        path_width = space.steps * space.channels
        if rows.shape[-1] != path_width + len(settings):
            raise ValueError(f"Expected rows of width {path_width + len(settings)}, as `pack` makes: got {rows.shape}.")
        rows = rows.double()
        paths = rows[..., :path_width].unflatten(-1, (space.steps, space.channels))
        unit_paths = (paths - rows.new_tensor(space.bounds[:, 0])) / rows.new_tensor(space.limits.width)
        codes = rows[..., path_width:]
        is_log = torch.from_numpy(settings.is_log).to(rows.device)
        on_scales = codes.where(is_log, 1).log().where(is_log, codes)
        unit_codes = (on_scales - rows.new_tensor(settings.origin)) / rows.new_tensor(settings.width)
        return torch.cat([(self._grid.to_points.to(rows) @ unit_paths).flatten(-2), unit_codes], -1)


def predict(belief: Belief, rows: Tensor, level: float, observation_noise: bool) -> Prediction:
    """The median and the central interval at unit rows. A rising map takes quantiles to quantiles."""
    mean, variance = map(torch.cat, zip(*map(belief.moments, rows.split(ROWS_AT_ONCE)), strict=True))
    reach = norm.ppf((1 + level) / 2) * (variance + observation_noise * belief.noise).sqrt()
    quantiles: list[NDArray] = [belief.warp.undo(scores).cpu().numpy() for scores in (mean, mean - reach, mean + reach)]
    return Prediction(*quantiles)


def _mean(warp: Warp, mean: Tensor, variance: Tensor) -> Tensor:
    values, weights = _quadrature(warp, mean, variance)
    return values @ weights


def _variance(warp: Warp, mean: Tensor, variance: Tensor) -> Tensor:
    values, weights = _quadrature(warp, mean, variance)
    return (values - (values @ weights)[..., None]).square() @ weights


def _quadrature(warp: Warp, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The outcome at Gauss–Hermite points of a normal score, along a new last axis, and their weights."""
    points, weights = map(mean.new_tensor, np.polynomial.hermite_e.hermegauss(QUADRATURE_POINTS))
    return warp.undo(mean[..., None] + variance.sqrt()[..., None] * points), weights / weights.sum()
