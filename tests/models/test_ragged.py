"""Paths of very unequal length cost memory in proportion to their points, or are refused with their size."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gpsig import pack
from gpsig.models import ExactPathGP, VariationalPathGP
from gpsig.transforms import Lags
from tests.support.path_data import LONE_SIGNATURE, walks

pytestmark = pytest.mark.usefixtures("short_start")

PATHS, TARGETS = walks(40, lengths=(2, 30))
Y = TARGETS[:, 0]

# Padded to one length, these would be 2.4 million numbers. They have 10,000.
SHORT, SHORT_TARGETS = walks(1000, lengths=(3, 5))
WITH_ONE_LONG = [*SHORT[:500], walks(1, lengths=(1200, 1200))[0][0] / 10, *SHORT[501:]]
PADDED_NUMBERS = 1000 * 1200 * 2


class LargestTensor(TorchDispatchMode):
    """Finds the most numbers that any operation returns, not counting views."""

    numbers = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.numbers = max(self.numbers, result.numel())
        return result


@pytest.fixture
def little_free_padding(monkeypatch):
    monkeypatch.setattr("gpsig.data.paths.FREE_PADDING", 100)
    monkeypatch.setattr("gpsig.data.paths.MOST_PADDING", 1.2)


@pytest.mark.parametrize("kind", [ExactPathGP, VariationalPathGP])
def test_predicting_pads_no_short_path_to_the_longest(kind, little_free_padding):
    model = kind(SHORT[:10], SHORT_TARGETS[:10])
    with LargestTensor() as all_short:  # the views of a short path are larger than it is
        model.predict(SHORT)
    with LargestTensor() as largest:
        mean, _ = model.predict(WITH_ONE_LONG)
    assert len(mean) == 1000 and largest.numbers <= max(all_short.numbers, PADDED_NUMBERS / 20)


@pytest.mark.parametrize("streamed", [False, True])
def test_variational_training_pads_no_short_path_to_the_longest(streamed, little_free_padding):
    batches = [(WITH_ONE_LONG, SHORT_TARGETS)] if streamed else None
    with LargestTensor() as largest:
        model = VariationalPathGP(WITH_ONE_LONG, SHORT_TARGETS, inducing=4, **LONE_SIGNATURE)
        model.fit(batches, epochs=1, batch_size=1000, verbose=False)
    assert largest.numbers < PADDED_NUMBERS / 20


def test_the_start_under_a_sum_of_views_pads_no_short_path_to_the_longest(little_free_padding, monkeypatch):
    monkeypatch.setattr("gpsig.models.exact.training.MOST_PATHS", 30)
    with LargestTensor() as largest:
        VariationalPathGP(WITH_ONE_LONG, SHORT_TARGETS[:, 0], inducing=4, views=["ending"]).fit(verbose=False)
    assert largest.numbers < PADDED_NUMBERS / 20


@pytest.mark.parametrize("targets", [Y, TARGETS], ids=["one output", "two"])
def test_grouping_by_length_changes_no_exact_prediction(targets, little_free_padding):
    model = ExactPathGP(PATHS[:15], targets[:15], transform=Lags(1)).eval()
    joint = model(pack(PATHS))
    assert_close(model.predict(PATHS), (joint.mean, joint.variance))


@pytest.mark.parametrize(
    ("targets", "likelihood", "streamed", "views"),
    [
        (TARGETS, "gaussian", False, ["path"]),
        (TARGETS, "gaussian", True, ["ending"]),
        (np.arange(40) % 3, "multiclass", False, ["path", "ending"]),
        (Y, FixedNoiseGaussianLikelihood(torch.linspace(0.01, 1, 40)), False, ["ending"]),
    ],
)
def test_grouping_by_length_changes_no_variational_fit(targets, likelihood, streamed, views, little_free_padding):
    def fit(paths):
        model = VariationalPathGP(paths, targets, channels=2, likelihood=likelihood, inducing=5, views=views)
        return model.fit([(paths, targets)] if streamed else None, epochs=2, batch_size=20, verbose=False)

    ragged = fit(PATHS)
    padded = fit(pack(PATHS))
    assert_close(ragged.state_dict(), padded.state_dict())
    if likelihood == "multiclass":
        assert_close(ragged.predict_proba(PATHS), padded.predict_proba(pack(PATHS)))


def test_a_kernel_of_fixed_columns_gets_one_width(little_free_padding):
    def predictions(paths):
        kernel = RBFKernel().initialize(lengthscale=5.0)
        model = VariationalPathGP(paths, Y, channels=2, covar_module=kernel, inducing=5)
        return model.fit(epochs=2, batch_size=7, verbose=False).predict(paths)

    assert_close(predictions(PATHS), predictions(pack(PATHS)))


def test_the_exact_model_counts_its_rows_before_making_them(monkeypatch):
    monkeypatch.setattr("gpsig.runtime.memory.free_memory", lambda device: 10**9)
    paths = [*SHORT[:999], np.zeros((100_000, 2))]
    complaint = r"1,000 paths, each padded to 100,000 points, needs [\d.]+ GB, but 1.0 GB are free. Thin the longest"
    with LargestTensor() as largest, pytest.raises(MemoryError, match=complaint):
        ExactPathGP(paths, SHORT_TARGETS)
    assert largest.numbers < 10**6
