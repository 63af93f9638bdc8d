"""The default kernel uses what the user said, and guesses nothing."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from botorch.cross_validation import batch_cross_validation, gen_loo_cv_folds
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.kernels import MaternKernel, RBFKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from sklearn.metrics import r2_score
from torch.testing import assert_close

import gpsig
from gpsig.models import ExactPathGP, VariationalPathGP
from gpsig.transforms import Lags, TimeGrid
from gpsig.transforms.features import ChannelScaler
from tests.support.folders import ROOT

RNG = np.random.default_rng(0)
WALKS = RNG.normal(size=(90, 8, 2)).cumsum(1)
STEPS = RNG.exponential(1, (90, 8))
ODOMETERS = np.stack([STEPS.cumsum(1), RNG.normal(size=(90, 8))], -1)
# Release 0.1.0 wrote these. It took their rising first channel for a clock, and falling times for none.
STORED = torch.load(ROOT / "tests/stored/rising_states.pt")


def scaler(kernel):
    return next(part for part in kernel.modules() if isinstance(part, ChannelScaler))


def test_the_order_of_the_channels_does_not_matter():
    late_share = STEPS[:, 4:].sum(1) / STEPS.sum(1)
    first, second = (
        ExactPathGP(paths[:60], late_share[:60]).fit(steps=15, verbose=False).predict(paths[60:])
        for paths in (ODOMETERS, ODOMETERS[..., ::-1])
    )
    assert_close(first, second)
    assert r2_score(late_share[60:], first[0]) > 0.8


@pytest.mark.parametrize(
    ("options", "channels"),
    [
        ({}, 3),
        ({"add_time": False}, 2),
        ({"times": range(8)}, 3),
        ({"times": range(8), "add_time": True}, 4),
        ({"transform": TimeGrid(8)}, 3),
        ({"transform": Lags(1)}, 5),
    ],
)
def test_a_clock_is_added_unless_the_user_gave_one(options, channels):
    assert len(scaler(gpsig.default_kernel(ODOMETERS, **options)).scale) == channels


@pytest.mark.parametrize("count", [5, 20, 90])
@pytest.mark.parametrize("wild", [-9999, 1e300])
def test_a_wild_value_sets_no_scale(count, wild):
    paths = WALKS[:count].copy()
    paths[3, 4, 0] = wild
    others = np.delete(paths[..., 0], 3 * 8 + 4)
    found = scaler(gpsig.default_kernel(paths))
    assert_close(found.scale[:2].numpy(), np.array([others.std(), paths[..., 1].std()]))
    assert found.centre[0] == pytest.approx(others.mean())


def test_a_spike_in_every_path_is_not_wild():
    paths = RNG.normal(0, 0.01, (30, 300, 1))
    paths[np.arange(30), RNG.integers(300, size=30), 0] = RNG.uniform(50, 100, 30)
    assert scaler(gpsig.default_kernel(paths)).scale[0] == pytest.approx(paths.std())


SCHEDULES = np.array([[1, 0, 0, 0, 0], [0, 1, 1, 1, 1], [0, 2, 1, 0, 0], [2, 0, 1, 2, 1]], dtype=float)[..., None]
MOVING = SCHEDULES + np.array([0, 0, 0, 0, 1e-9])[:, None]


@pytest.mark.parametrize("transform", [None, Lags(1)])
@pytest.mark.parametrize(("training", "packed"), [(SCHEDULES, False), (MOVING, False), (MOVING, True)])
def test_the_default_kernel_keeps_the_still_ends_of_paths_of_one_length(transform, training, packed):
    """As in schedules that end at a bound. A last move of 1e-9 changes little, and cannot be taken for padding."""
    kernel = gpsig.default_kernel(gpsig.pack(training) if packed else training, channels=1, transform=transform)
    expected = kernel(gpsig.pack(MOVING)).to_dense()
    for length in (5, 8):
        assert_close(kernel(gpsig.pack(SCHEDULES, length=length)).to_dense(), expected)


def test_the_default_kernel_asks_whether_the_repeats_that_end_a_row_are_padding():
    with pytest.raises(ValueError, match=r"may be padding .* gpsig\.unpack"):
        gpsig.default_kernel(gpsig.pack(SCHEDULES), channels=1)


def test_the_default_kernel_asks_for_the_channels_of_rows():
    with pytest.raises(ValueError, match="how many channels"):
        gpsig.default_kernel(gpsig.pack(WALKS))


@pytest.mark.parametrize("options", [{}, {"depth": 4, "order": 1}, {"static_kernel": MaternKernel(2.5)}])
def test_each_member_of_a_batched_default_kernel_is_a_kernel_of_its_own(options):
    rows = gpsig.pack(WALKS[:5])
    batched = gpsig.default_kernel(WALKS, batch_shape=[3, 2], **options)
    single = gpsig.default_kernel(WALKS, **options)
    assert_close(batched(rows).to_dense(), single(rows).to_dense().expand(3, 2, 5, 5))
    first = single(rows).to_dense()
    for members, alone in zip(batched.parameters(), single.parameters(), strict=True):
        members.data[2, 1] += 0.3
        alone.data = alone.data + 0.3
    assert_close(batched(rows).to_dense()[[0, 2], [0, 1]], torch.stack([first, single(rows).to_dense()]))


def test_a_batched_default_kernel_serves_botorchs_outputs_and_folds():
    rows, ends = gpsig.pack(WALKS[:, :4]), torch.tensor(WALKS[:, 3])
    briefly = {"optimizer_kwargs": {"options": {"maxiter": 5}}}
    model = SingleTaskGP(rows[:30], ends[:30], covar_module=gpsig.default_kernel(WALKS[:30, :4], batch_shape=[2]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), **briefly)
    assert r2_score(ends[30:], model.posterior(rows[30:]).mean.detach()) > 0.7

    folds = gen_loo_cv_folds(rows[:12], ends[:12, :1])
    kernel = gpsig.default_kernel(WALKS[:12, :4], batch_shape=[12])
    found = batch_cross_validation(
        SingleTaskGP, ExactMarginalLogLikelihood, folds, briefly, model_init_kwargs={"covar_module": kernel}
    )
    assert r2_score(ends[:12, 0], found.posterior.mean.flatten()) > 0.3


def test_the_default_kernel_is_the_models_own_and_trains_in_botorch():
    rows, ends = gpsig.pack(WALKS), torch.tensor(WALKS[:, -1, :1])
    kernel = gpsig.default_kernel(rows[:50], channels=2)
    assert_close(kernel(rows).to_dense(), ExactPathGP(WALKS[:50], ends[:50]).covar_module(rows).to_dense())
    model = SingleTaskGP(rows[:50], ends[:50], covar_module=kernel)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    assert r2_score(ends[50:], model.posterior(rows[50:]).mean.detach()) > 0.95


def test_a_model_with_its_own_lift_beside_the_clock_can_be_pickled():
    model = ExactPathGP(WALKS[:9], WALKS[:9, -1, 0], static_kernel=MaternKernel(2.5)).fit(steps=2, verbose=False)
    assert_close(pickle.loads(pickle.dumps(model)).predict(WALKS[9:]), model.predict(WALKS[9:]))


class Smooth(torch.nn.Conv1d):
    def forward(self, paths):
        return super().forward(paths.flatten(0, -3).mT).mT.reshape(paths.shape)


MAKERS = {
    "exact": lambda paths, transform: ExactPathGP(paths, WALKS[:9, -1, 0], transform=transform),
    "variational": lambda paths, transform: VariationalPathGP(paths, WALKS[:9, -1, 0], transform=transform),
    "own kernel": lambda paths, transform: ExactPathGP(
        paths, WALKS[:9, -1, 0], covar_module=gpsig.SignatureKernel(RBFKernel(), channels=2, transform=transform)
    ),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_transform_that_sees_padding_gets_one_length_at_a_time(make):
    ragged = [WALKS[0, :5], *WALKS[1:9]]
    with pytest.raises(ValueError, match=r"Path 0 has 5 points.*padding would change"):
        make(ragged, Smooth(2, 2, 3, padding=1))
    model = make(WALKS[:9], Smooth(2, 2, 3, padding=1))
    assert model.predict(ragged[:1])[0].isfinite().all()
    with pytest.raises(ValueError, match="padding would change"):
        model.predict(ragged)

    model = make(ragged, torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(0.5), Lags(1)))
    assert_close(model.predict(ragged)[0][:1], model.predict(ragged[:1])[0])


class Flip(torch.nn.Module):
    def forward(self, paths):
        return -paths


@pytest.mark.parametrize(
    ("name", "make", "options"),
    [
        ("exact", ExactPathGP, {}),
        ("own lift", ExactPathGP, {"static_kernel": MaternKernel(2.5)}),
        ("falling times", ExactPathGP, {"times": range(5), "transform": Flip()}),
        ("variational", VariationalPathGP, {"inducing": 3}),
    ],
)
def test_a_stored_state_keeps_the_clock_that_it_was_made_with(name, make, options):
    paths = STORED["paths"]
    model = make(paths[:9], paths[:9, -1, 1], **options)
    model.load_state_dict(STORED[name]["state"])
    assert_close(model.predict(paths[9:], times=options.get("times")), STORED[name]["prediction"])


def test_a_stored_checkpoint_keeps_its_clock_too(tmp_path):
    file, paths = shutil.copy(ROOT / "tests/stored/rising_checkpoint_v1.pt", tmp_path), STORED["paths"]
    model = VariationalPathGP(paths[:9], paths[:9, -1, 1], inducing=3)
    with pytest.raises(ValueError, match="seed"):
        model.fit(epochs=3, seed=1, checkpoint=file, verbose=False)
    assert len(model.features) == 3
    model.fit(epochs=3, checkpoint=file, verbose=False)
    assert_close(model.predict(paths[9:]), STORED["variational"]["prediction"])
