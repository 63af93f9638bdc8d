import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def brief_fits(short_start):
    """An emulated card is slow."""


@pytest.fixture(params=[None, "cuda"], ids=["usual default", "card as default"])
def assert_same_on_the_card(request):
    """Takes `use(device)`, which returns a list of results. The card's run has each default device in turn."""

    def check(use):
        torch.manual_seed(0)
        expected = use("cpu")
        torch.manual_seed(0)
        torch.set_default_device(request.param)
        try:
            found = use("cuda")
        finally:
            torch.set_default_device(None)
        assert expected
        torch.testing.assert_close(as_tensors(found), as_tensors(expected), rtol=0, atol=1e-6, equal_nan=True)

    return check


def as_tensors(results):
    return [part.detach().cpu() if torch.is_tensor(part) else torch.tensor(np.array(part)) for part in results]
