"""Paths as the solvers take them, and the way back to the caller's shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpsig.data.paths import PaddedPaths, pad_paths
from gpsig.kernels.checks import check_finite
from gpsig.kernels.layout import BatchLayout, X, Y
from gpsig.kernels.lifts import StaticKernel, read_lift
from gpsig.solvers.tile import TILE_AXES, TilePaths

FEWEST_POINTS = 2  # in a tile's path, so that every pair has a cell
SIDE_NAMES = ("x", "y")


class Problem:
    """One or two sets of paths, lifted and folded into the shapes that the solvers take."""

    def __init__(
        self,
        sides: list[PaddedPaths],
        static_kernel: StaticKernel | None,
        paired: bool,
        positions: Sequence[Tensor | None],
    ) -> None:
        self._sides = sides
        self._paired = paired
        self._positions = positions
        widest = torch.float32 if sides[0].points.is_mps else torch.float64
        sides = [_without_expansions(paths) for paths in sides]
        lift, features, self.precision = read_lift(static_kernel, [paths.points.to(widest) for paths in sides])
        self._set_shapes = [points.shape[:-2] for points in features]

        # Paired paths are n batches, each of one path against one.
        shapes = [(*shape, 1) if paired else shape for shape in self._set_shapes]
        parameters = lift.parameters.unsqueeze(-2) if paired else lift.parameters
        self._layout = BatchLayout(shapes[0], shapes[-1])
        self.lift = lift._replace(parameters=self._layout.fold_parameters(parameters))
        self.x = self._fold(features[X], sides[X].own_lengths, X)
        self.y = None if len(sides) == 1 else self._fold(features[Y], sides[Y].own_lengths, Y)

    def unfold(self, values: Tensor) -> Tensor:
        """A tile's values as `(..., n, m)`, or `(..., n)` if they are paired, and then each pair's own axes."""
        first_own_axis = len(TILE_AXES) - values.ndim
        values = self._layout.unfold(values)
        return values.squeeze((first_own_axis - 2, first_own_axis - 1)) if self._paired else values

    def check_points(self) -> None:
        """Raise `ValueError` at the first NaN or infinity in the paths."""
        for side, paths in enumerate(self._sides):
            check_finite(paths.points, SIDE_NAMES[side], self._positions[side])

    def name_path(self, side_name: str, flat_position: int) -> str:
        """What a refusal calls one of the tile's paths."""
        side = SIDE_NAMES.index(side_name)
        positions = self._positions[side]
        if positions is None:
            return str(flat_position)
        folded = self._layout.fold(positions.expand(self._set_shapes[side]), side)
        return str(int(folded.flatten()[flat_position]))

    def _fold(self, features: Tensor, lengths: Tensor | None, side: int) -> TilePaths:
        features = pad_paths(features, max(FEWEST_POINTS, features.shape[-2]))
        if lengths is not None:
            lengths = lengths.clamp_min(FEWEST_POINTS).expand(features.shape[:-2])
            lengths = self._layout.fold(lengths, side)
        return TilePaths(self._layout.fold(features, side, trailing=2), lengths=lengths)


def _without_expansions(paths: PaddedPaths) -> PaddedPaths:
    """Keep one of any batches that `expand` made, unless each needs its own gradient."""
    strides = paths.points.stride()[:-3]
    if paths.points.requires_grad or 0 not in strides:
        return paths
    index = tuple(slice(None) if stride else slice(1) for stride in strides)
    lengths = None if paths.own_lengths is None else paths.own_lengths[index]
    return PaddedPaths(paths.points[index], lengths)
