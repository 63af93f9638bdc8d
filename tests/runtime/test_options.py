import numpy as np
import pytest
import torch

from gpsig.runtime.devices import cpu_by_default
from gpsig.runtime.options import check_integer, check_number


@pytest.mark.parametrize("three", [3, np.uint8(3), torch.tensor(3)])
def test_any_integer_becomes_an_int(three):
    assert type(check_integer("count", three, least=3, most=3)) is int


@pytest.mark.parametrize(
    "value", [0, 13, 2.0, True, "2", None, np.array(2.5), np.arange(2), torch.tensor(2.5)], ids=repr
)
def test_other_values_are_named(value):
    with pytest.raises(ValueError, match="order must be an integer from 1 to 12, got"):
        check_integer("order", value, least=1, most=12)


def test_a_number_is_held_to_its_bounds():
    assert check_number("rate", np.float32(1), above=0, most=1) == 1.0
    assert check_number("rate", 0, least=0) == 0.0
    for value in (0, 2):
        with pytest.raises(ValueError, match=f"rate must be above 0 and at most 1, got {value}"):
            check_number("rate", value, above=0, most=1)
    for value in (np.nan, np.inf, "1", None, np.timedelta64(3, "ns"), np.timedelta64(3, "D")):
        with pytest.raises(ValueError, match="rate must be a finite number"):
            check_number("rate", value)


def test_a_decorated_function_makes_its_tensors_on_the_cpu_under_any_default():
    with torch.device("meta"):
        assert cpu_by_default(torch.zeros)(1).is_cpu
        assert torch.zeros(1).is_meta
