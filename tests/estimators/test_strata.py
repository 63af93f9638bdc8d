"""Which held-out paths are calibrated apart, on points along a line whose errors are known."""

import pytest
import torch

from gpsig.data.relatives import Relatives
from gpsig.estimators.strata import find_strata

PLACES = torch.arange(400.0)
COVARIANCE = -(PLACES[:, None] - PLACES).abs()


@pytest.mark.parametrize("freedom", [2.0, 100.0])
def test_errors_that_do_not_depend_on_the_path_are_one_stratum_however_heavy_their_tails(freedom):
    errors = torch.distributions.StudentT(freedom).sample((400, 5))
    assert (find_strata(errors, COVARIANCE, None) == 0).double().mean() > 0.9


def test_strata_follow_the_errors_size_even_where_a_target_is_missing():
    expected = (PLACES // 134).long()
    errors = (torch.randn(400) * 0.05**expected).index_fill(0, torch.arange(0, 400, 3), torch.nan)
    is_inside = (PLACES % 134 - 67).abs() < 40
    assert torch.equal(find_strata(errors[:, None], COVARIANCE, None)[is_inside, 0], expected[is_inside])


def test_an_error_that_relatives_share_does_not_make_them_easy():
    groups = (PLACES // 20).long()
    errors = torch.where(groups % 4 == 1, 0.01, 1.0)[:, None]
    assert find_strata(errors, COVARIANCE, None).any()
    assert not find_strata(errors, COVARIANCE, Relatives.from_groups(groups)).any()
