"""The variational model on paths that are not independent."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from numpy.lib.stride_tricks import sliding_window_view
from torch.testing import assert_close

from gpsig.data.relatives import Relatives
from gpsig.models import VariationalPathGP
from gpsig.models.variational import calibration, inducing
from tests.support.path_data import LONE_SIGNATURE

RNG = np.random.default_rng(0)
PATHS = [RNG.normal(size=(4 + position % 3, 2)).cumsum(0) for position in range(18)]
GROUPS = RNG.integers(5, size=18)
TARGETS = np.array([path[-1] for path in PATHS]) + RNG.normal(0, 3, (5, 2))[GROUPS]
GAPS = np.where(np.arange(36).reshape(18, 2) % 7 == 0, np.nan, TARGETS)
KNOWN_NOISE = torch.linspace(0.5, 2, 18).double()
KINDS = {
    "one output": lambda: (TARGETS[:, 0], {}),
    "missing targets": lambda: (GAPS, {}),
    "shared noise": lambda: (TARGETS, {"likelihood": GaussianLikelihood()}),
    "known noise": lambda: (TARGETS[:, 0], {"likelihood": FixedNoiseGaussianLikelihood(KNOWN_NOISE)}),
    "fixed columns": lambda: (TARGETS[:, 0], {"covar_module": RBFKernel(ard_num_dims=12)}),
}


def fitted(kind, groups, **fit_options):
    targets, options = KINDS[kind]()
    model = VariationalPathGP(
        PATHS, targets, groups=groups, inducing=6, **({} if "covar_module" in options else LONE_SIGNATURE), **options
    )
    return model.fit(epochs=3, verbose=False, **fit_options)


@pytest.mark.parametrize("kind", KINDS)
def test_held_out_errors_are_those_of_a_posterior_without_the_group(kind, monkeypatch):
    monkeypatch.setattr(inducing, "PATHS_AT_ONCE", 3)
    monkeypatch.setattr(inducing, "MOST_KEPT", 0 if "noise" in kind else 1000)
    model = fitted(kind, None)
    errors = calibration.held_out_errors(model, Relatives.from_groups(torch.tensor(GROUPS)))

    (rows,) = model.train_inputs
    held = torch.tensor(GROUPS[0] == GROUPS)
    if kind == "known noise":
        model.likelihood.noise = KNOWN_NOISE.where(~held, 1e15)
        mean, variance = model.fit_posterior(verbose=False).predict(rows[held])
        variance = variance + KNOWN_NOISE[held]
    else:
        model.fit_posterior([(rows[~held], model.train_targets[~held])], verbose=False)
        mean, variance = model.predict(rows[held], observation_noise=True)
    assert_close(errors[held].squeeze(1), (model.train_targets[held] - mean) / variance.sqrt(), equal_nan=True)


@pytest.mark.parametrize("kind", ["one output", "missing targets"])
def test_groups_widen_the_intervals_and_keep_the_means(kind):
    plain, alone, grouped = (fitted(kind, groups).predict(PATHS) for groups in (None, range(18), GROUPS))
    assert_close(alone, plain, rtol=0, atol=0)
    assert_close(grouped[0], plain[0])
    assert (grouped[1] > 2 * plain[1]).all()


def test_a_fit_with_no_learning_rate_keeps_the_variances():
    assert_close(*(fitted("one output", groups, lr=0).state_dict() for groups in (None, GROUPS)))


def test_a_resumed_run_is_widened_once_and_a_saved_model_keeps_its_groups(tmp_path):
    first, again = (fitted("one output", GROUPS, checkpoint=tmp_path / "run.pt") for _ in range(2))
    again.save(tmp_path / "model.pt")
    loaded = VariationalPathGP.load(tmp_path / "model.pt")
    assert_close(loaded.predict(PATHS), first.predict(PATHS))
    assert torch.equal(loaded.groups, first.groups)


@pytest.mark.parametrize(
    ("options", "epochs"), [({"inducing": 16, **LONE_SIGNATURE}, 20), ({"views": ["start", "ending", "peaks"]}, None)]
)
def test_copies_get_intervals_that_hold_for_new_paths(options, epochs):
    covered = []
    for rng in map(np.random.default_rng, range(4)):
        paths = rng.normal(size=(330, 4, 2)).cumsum(1)
        targets = paths[:, -1, 0] + rng.normal(0, 1.5, 330)
        model = VariationalPathGP(paths[:30].repeat(4, 0), targets[:30].repeat(4), **options)
        mean, variance = model.fit(epochs=epochs, verbose=False).predict(paths[30:], observation_noise=True)
        covered.append(abs(mean.numpy() - targets[30:]) < 1.645 * variance.sqrt().numpy())
    assert 0.85 < np.mean(covered) < 0.95


def test_the_search_and_the_folds_are_bounded(monkeypatch):
    searched = []
    find = calibration.find_relatives
    monkeypatch.setattr(
        calibration, "find_relatives", lambda paths, **y: searched.append(len(paths)) or find(paths, **y)
    )
    for name, value in {"FIRST_SEARCHED": 40, "MOST_SEARCHED": 1200, "MOST_FOLDS": 5}.items():
        monkeypatch.setattr(calibration, name, value)
    rng = np.random.default_rng(0)
    targets = rng.normal(size=150)
    assert VariationalPathGP(rng.normal(size=(150, 12)), targets, inducing=4).relatives is None
    assert searched == [40]

    model = VariationalPathGP(sliding_window_view(rng.normal(size=161), 12), targets, inducing=4).eval()
    errors = calibration.held_out_errors(model, model.relatives)
    assert searched == [40, 40, 100]
    assert errors.shape == (100, 1)
    assert 5 <= errors.isfinite().sum() <= 5 * 4  # a fold scores up to a third of a window's length


def test_groups_that_would_have_no_effect_are_refused():
    with pytest.raises(ValueError, match="needs Gaussian noise"):
        VariationalPathGP(PATHS, GROUPS % 2, likelihood="bernoulli", groups=GROUPS)
    with pytest.raises(ValueError, match="leave out batches"):
        fitted("one output", GROUPS, batches=[(PATHS, TARGETS[:, 0])])
