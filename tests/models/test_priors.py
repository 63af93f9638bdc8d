import pytest
import torch
from torch.distributions import biject_to

from gpsig.models import ExactPathGP


@pytest.mark.parametrize("leap", [-20.0, 5.0])
def test_every_value_that_a_sampler_can_reach_can_be_set(leap):
    model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0])
    for _, module, prior, value_of, set_value in model.named_priors():
        shape = value_of(module).shape
        value = biject_to(prior.expand(shape).support)(torch.full(shape, leap, dtype=torch.float64))
        set_value(module, value)
        torch.testing.assert_close(value_of(module), value)
