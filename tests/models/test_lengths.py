"""A path is as long as it was given. Only packed rows and NaN tails are padded."""

import numpy as np
import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import nn
from torch.testing import assert_close

from gpsig import pack
from gpsig.data.ends import with_marked_ends, without_marks
from gpsig.data.paths import RaggedPaths
from gpsig.models import ExactPathGP, VariationalPathGP
from gpsig.transforms import Basepoint, Lags, LeadLag
from gpsig.views.table import MODEL_VIEWS
from tests.support.path_data import LONE_SIGNATURE

rng = np.random.default_rng(0)
COUNTS = [rng.integers(0, 2, size=(length, 2)).astype(float) for length in rng.integers(3, 8, size=30)]
COUNTS += [np.zeros((3, 2)), np.zeros((6, 2)), np.full((4, 2), -8.0), np.ones((1, 2))]
Y = np.array([path.sum() for path in COUNTS])
SMOOTH_VIEWS = [name for name in MODEL_VIEWS if name not in ("quantiles", "peaks", "size")]  # no kink at a tie


def with_steps(paths):
    return [np.c_[path, np.arange(len(path))] for path in paths]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_marks_keep_lengths_and_come_off_exactly(dtype):
    paths = RaggedPaths.from_list([torch.tensor(path, dtype=dtype) for path in COUNTS])
    found = without_marks(with_marked_ends(paths).padded(9).points)
    assert torch.equal(found.lengths, paths.lengths)
    assert torch.equal(found.points, paths.padded(9).points)


def equal_points(first, second):
    return (first[..., :, None, :] == second[..., None, :, :]).all(-1).double()


@pytest.mark.parametrize(
    "transform", [None, Lags(2), LeadLag(), Basepoint(), nn.Threshold(0.0, -5.0), nn.Sequential(nn.Tanh(), LeadLag())]
)
def test_the_clock_is_one_that_was_written_out_by_hand(transform):
    paths = COUNTS[:-1]  # one point cannot move, however many a transform makes of it
    model = ExactPathGP(paths, Y[:-1], transform=transform, **LONE_SIGNATURE)
    transformed = paths if transform is None else [transform(torch.tensor(path)).numpy() for path in paths]
    by_hand = ExactPathGP(with_steps(transformed), Y[:-1], add_time=False)
    assert_close(*(each.covar_module(*each.train_inputs).to_dense() for each in (model, by_hand)), rtol=0, atol=1e-10)


@pytest.mark.parametrize("make", [ExactPathGP, VariationalPathGP])
def test_every_form_of_a_path_keeps_its_length(make):
    model = make(COUNTS, Y)
    model = model.fit_posterior(verbose=False) if make is VariationalPathGP else model.eval()
    short, long = COUNTS[-4:-2]
    expected = model.predict([short, long])[0]
    assert abs(expected[0] - expected[1]) > 1e-3
    with_nan_tail = np.stack([np.r_[short, np.full((3, 2), np.nan)], long])
    assert_close(model.predict(with_nan_tail)[0], expected)
    assert_close(model(model.pack([short, long])).mean, expected)
    assert_close(model(torch.tensor(long)[None]).mean, expected[1:])
    assert_close(model.posterior(model.train_inputs[0]).mean[-4:-2, 0], expected)
    assert_close(model.predict(pack([short, long]))[0], model.predict([short[:1], long[:1]])[0])
    told = model.condition_on_observations([long], [50.0], noise=[1e-9])
    assert told.predict([long])[0].item() == pytest.approx(50, abs=1e-3)
    for each in model, told:
        before = each.predict(COUNTS)[0]
        assert_close(each.float().predict(COUNTS)[0].double(), before, rtol=0, atol=0.05)
        assert_close(each.double().predict(COUNTS)[0], before, rtol=0, atol=0.05)


def test_a_constant_path_keeps_its_level_and_its_duration():
    levels, durations = rng.uniform(-3, 3, 60), rng.integers(2, 12, 60)
    paths = [np.full(duration, level) for level, duration in zip(levels, durations, strict=True)]
    model = ExactPathGP(paths, levels + durations).fit(steps=25, verbose=False)
    assert model.predict([[2] * 4, [-2] * 4, [2] * 9])[0].tolist() == pytest.approx([6, 2, 11], abs=0.2)


def test_a_lift_that_compares_exactly_sees_no_mark():
    model = ExactPathGP(COUNTS, Y, static_kernel=equal_points)
    features = model.covar_module.base_kernel.transform(model.train_inputs[0].unflatten(1, (-1, 2)))
    assert features[..., 0].unique().numel() == 3


def test_a_matrix_of_one_channel_is_read_as_the_training_paths_were():
    paths = np.array([[0, 1, 1, 1], [0, 0, 1, 2], [2, 2, 2, 2], [1, 0, 0, 1.0]])
    y = paths.sum(1)
    from_array = ExactPathGP(paths, y)
    expected = from_array.predict(paths.tolist())
    assert_close(from_array.predict(paths), expected)
    assert_close(ExactPathGP(torch.tensor(paths), y).predict(torch.tensor(paths)), expected)
    always_moving = ExactPathGP(paths[1::2], y[1::2])
    assert_close(always_moving.predict(pack([[0, 1], [0, 1, 2]])), always_moving.predict([[0, 1], [0, 1, 2]]))
    from_rows = ExactPathGP(paths, y, channels=1)
    assert_close(from_rows.predict(paths[:1]), from_rows.predict([[0, 1]]))


def test_the_hosts_train_on_the_true_lengths():
    model = ExactPathGP(COUNTS, Y).train()
    assert_close(model(pack(COUNTS)).covariance_matrix, model(*model.train_inputs).covariance_matrix)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), optimizer_kwargs={"options": {"maxiter": 3}})
    assert not model.training


def test_gradients_pass_the_mark():
    model = ExactPathGP(COUNTS, Y, views=SMOOTH_VIEWS).eval()
    path = torch.tensor([[0.0, 1.0], [1.0, 1.0], [1.0, 1.0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda path: model([path]).mean, path)


def test_feeds_that_end_at_zero():
    feeds = rng.uniform(size=(10, 6)) * [1, 1, 1, 0, 0, 0]
    model = ExactPathGP(feeds, feeds.sum(1))
    assert_close(model.predict(torch.tensor(feeds)), model.predict(feeds))
    assert_close(model.posterior(pack(feeds)).mean[:, 0], model.predict(feeds)[0])


PLANS = np.random.default_rng(1).uniform(size=(12, 5, 2))
AT_REST = PLANS[:3] * np.array([1, 1, 0, 0, 0])[:, None]


@pytest.mark.parametrize("make", [ExactPathGP, VariationalPathGP])
@pytest.mark.parametrize("packed", [False, True])
def test_a_row_of_the_one_training_length_is_whole(make, packed):
    """As a bounded search makes them. A last move of 1e-9 changes little, and cannot be taken for padding."""
    model = make(pack(PLANS) if packed else PLANS, PLANS.sum((1, 2)), channels=2, views=SMOOTH_VIEWS)
    model = model.fit_posterior(verbose=False) if make is VariationalPathGP else model.eval()
    rows = pack(AT_REST)
    moving = rows + 1e-9 * torch.eye(10)[-1]
    expected = model.predict(moving)[0]
    assert_close(model.predict(rows)[0], expected)
    assert_close(model.posterior(rows[:, None]).mean.flatten(), expected)
    slopes = [torch.autograd.functional.jacobian(lambda x: model(x).mean.sum(), each) for each in (rows, moving)]
    assert_close(*slopes)
    told = [model.condition_on_observations(each, [9.0] * 3).predict(PLANS[3:] / 2) for each in (rows, moving)]
    assert_close(*told)

    short = AT_REST[0, :3]
    alone = model.predict([short])[0]
    assert abs(alone - expected[0]) > 1e-3
    for mixed in [short, AT_REST[0]], model.pack([short, AT_REST[0]]):
        assert_close(model.posterior(mixed).mean.flatten(), torch.cat([alone, expected[:1]]))


def test_whole_rows_stay_whole_as_training_data_and_when_they_are_cut():
    plans = np.r_[AT_REST, PLANS[3:]]
    model = ExactPathGP(pack(PLANS), PLANS.sum((1, 2)), channels=2)
    model.set_train_data(pack(plans))
    assert torch.equal(model.train_inputs[0], model.pack(plans))
    early = model.until(3).eval()
    assert torch.equal(early.train_inputs[0], model.pack(plans[:, :4]))
    assert_close(early(pack(AT_REST)).mean, early.predict(AT_REST)[0])


def test_a_short_path_with_covariates_keeps_its_length():
    model = ExactPathGP(PLANS, PLANS.sum((1, 2)), covariates=np.arange(12.0))
    expected = model.predict([PLANS[0, :3]], covariates=[2.0])[0]
    assert_close(model.posterior([PLANS[0, :3]], covariates=[2.0]).mean[0], expected)


def test_predict_takes_the_rows_of_a_timed_model():
    times = [np.arange(len(path)) for path in COUNTS]
    model = ExactPathGP(COUNTS, Y, times=times)
    assert_close(model.predict(model.pack(COUNTS, times=times)), model.predict(COUNTS, times=times))
