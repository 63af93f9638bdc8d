"""A refusal names the path that is at fault."""

import pytest
import torch

from gpsig import NumericalError
from gpsig.solvers import reference
from gpsig.solvers.accuracy import solve_accurately
from gpsig.solvers.conditioning import SolveOptions
from gpsig.solvers.tile import Leaf, Lift, Profile, TilePaths

LINEAR = Lift((Leaf(Profile.INNER, 0, 1),), ((0,),), torch.tensor([[1.0, 0, 0]], dtype=torch.float64))


def lines(*ends):
    return TilePaths(torch.tensor([[[[0.0], [end]] for end in ends]], dtype=torch.float64))


@pytest.mark.parametrize(
    ("x", "y", "name_path", "expected"),
    [
        (lines(1, 1e200), None, None, "Path 1 of x"),
        (lines(1, 1), lines(1, 1, 1e200), None, "Path 2 of y"),
        (lines(1, 1), lines(1, 1, 1e200), lambda side, position: f"'{side.upper()}{position}'", "Path 'Y2' of y"),
    ],
)
def test_a_path_is_named_by_its_position_or_by_the_caller(x, y, name_path, expected):
    options = SolveOptions(reference.BACKEND, 2, torch.float64, torch.float64, normalize=True)
    if name_path is not None:
        options = options._replace(name_path=name_path)
    with pytest.raises(NumericalError, match=f"^{expected} is too large: its kernel with itself overflows"):
        solve_accurately(LINEAR, x, y, options)
