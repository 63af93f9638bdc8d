"""`pack(paths, length=...)` marks its padding, so that a packed path gives what the path itself does."""

from functools import partial

import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from torch import nn
from torch.testing import assert_close

from gpsig import (
    SignatureGPRegressor,
    SignatureKernel,
    TruncatedSignatureKernel,
    default_kernel,
    mmd_test,
    pack,
    unpack,
)
from gpsig.models import ExactPathGP, RunningPathGP, VariationalPathGP
from gpsig.transforms import Fade, Lags

LENGTH = 6
PLANS = np.random.default_rng(0).uniform(size=(12, LENGTH, 2))
PLANS[0, 3:] = 0
TOTALS = PLANS.sum((1, 2))
SHORT = [
    PLANS[1, :3],
    PLANS[1, :5],  # with one point of padding
    PLANS[1, :1],
    PLANS[0, :5],  # which ends by standing still
    np.zeros((3, 2)),
    np.full((4, 2), -0.5),
]


def trained(make, paths, **options):
    model = make(paths, TOTALS, **options)
    return model.fit_posterior(verbose=False) if make is VariationalPathGP else model.eval()


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("make", [ExactPathGP, VariationalPathGP])
def test_a_short_path_packed_to_the_one_training_length_stays_short(make, dtype, channels):
    model = trained(make, PLANS[..., :channels]).to(dtype)
    paths = [path[:, :channels] for path in (*SHORT, PLANS[0])]
    expected = model.predict(paths)[0]
    rows = pack(paths, length=LENGTH)
    for given in rows, rows.numpy(), unpack(rows, channels):
        assert_close(model.predict(given)[0], expected)
    assert_close(model.posterior(rows[:, None]).mean.flatten(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"transform": Lags(1)}, {"transform": Fade(2)}])
def test_a_stock_model_tells_padding_from_a_rest(options):
    kernel = default_kernel(PLANS, **options)
    stock = SingleTaskGP(pack(PLANS), torch.tensor(TOTALS)[:, None], covar_module=kernel)
    own = ExactPathGP(PLANS, TOTALS, **options)
    rows = pack([*SHORT, PLANS[0]], length=LENGTH)
    expected = own.covar_module(own.pack([*SHORT, PLANS[0]]).as_subclass(torch.Tensor)).to_dense()
    assert_close(kernel(rows).to_dense(), expected)
    at_rest = pack([*SHORT, PLANS[0]])[:1]  # plain repeats, as a bounded search leaves them
    moving = at_rest + 1e-9 * torch.eye(2 * LENGTH)[-1]
    assert_close(stock.posterior(at_rest).mean, stock.posterior(moving).mean)
    assert abs(stock.posterior(at_rest).mean - stock.posterior(rows[:1]).mean) > 1e-3


@pytest.mark.parametrize("options", [{}, {"add_time": False, "transform": Fade(2)}, {"add_time": False, "length": 3}])
def test_marked_rows_train_the_model_that_their_paths_do(options):
    paths = [*SHORT, *PLANS[6:]]
    rows = pack(paths, length=LENGTH)
    from_paths = trained(ExactPathGP, paths, **options)
    from_rows = trained(ExactPathGP, rows, channels=2, **options)
    expected = from_paths.predict(paths)
    assert_close(from_paths.predict(pack(paths, length=LENGTH + 2)), expected)
    assert_close(from_rows.predict(paths), expected)
    gram = default_kernel(paths, **options)(rows).to_dense()
    assert_close(default_kernel(unpack(rows, 2), **options)(rows).to_dense(), gram)
    assert_close(from_paths.train()(rows).covariance_matrix, from_rows.train()(rows).covariance_matrix)
    for dtype in torch.float32, torch.float64:
        assert_close(from_rows.to(dtype).predict(paths)[0].double(), expected[0], rtol=0, atol=0.01)


def test_marked_rows_keep_their_length_beside_covariates_and_as_new_observations():
    model = trained(ExactPathGP, PLANS, covariates=TOTALS / 2)
    doses = torch.linspace(2, 3, len(SHORT), dtype=torch.float64)[:, None]
    rows = torch.cat([pack(SHORT, length=LENGTH), doses], 1)
    assert_close(model.predict(rows), model.predict(SHORT, covariates=doses))
    model = trained(ExactPathGP, PLANS)
    told = [model.condition_on_observations(each, doses) for each in (SHORT, pack(SHORT, length=LENGTH))]
    assert_close(*(each.predict(PLANS) for each in told))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_gradients_pass_the_marked_padding(dtype):
    model = trained(ExactPathGP, PLANS).to(dtype)
    path = torch.tensor(SHORT[0], requires_grad=True)
    slopes = [torch.autograd.grad(model(each).mean.sum(), path) for each in ([path], pack([path], length=LENGTH))]
    assert_close(*slopes, rtol=1e-3, atol=1e-4)


def test_a_variational_fit_reads_the_marks():
    paths = [*SHORT, *PLANS[6:]]
    rows = pack(paths, length=LENGTH)
    make = partial(VariationalPathGP, targets=TOTALS, views=["path"], length=None)
    expected = make(paths).fit(batches=[(paths, TOTALS)], epochs=3, verbose=False).predict(paths)
    assert_close(make(paths).fit(batches=[(rows, TOTALS)], epochs=3, verbose=False).predict(rows), expected)
    fitted = [make(each, channels=2).fit(epochs=3, verbose=False).predict(rows) for each in (paths, rows)]
    assert_close(*fitted)


def equal_points(first, second):
    return (first[..., :, None, :] == second[..., None, :, :]).all(-1).double()


@pytest.mark.parametrize(
    ("lift", "transform"), [(None, nn.Sequential(nn.Threshold(0.0, -1.0), Fade(2))), (equal_points, None)]
)
def test_a_plain_kernel_sees_no_mark(lift, transform):
    kernel = SignatureKernel(lift, channels=2, transform=transform).double()
    assert_close(kernel(pack(SHORT, length=LENGTH)).to_dense(), kernel(pack(SHORT)).to_dense(), rtol=0, atol=1e-12)


def test_normalised_levels_see_no_mark():
    kernel = TruncatedSignatureKernel(None, channels=2).double()
    assert_close(kernel(pack(SHORT, length=LENGTH)).to_dense(), kernel(pack(SHORT)).to_dense())


def test_all_that_reads_paths_drops_marked_padding():
    paths = [*SHORT, *PLANS[6:]]
    padded = unpack(pack(paths, length=LENGTH), 2)
    model = trained(ExactPathGP, PLANS)
    assert_close(model.novelty(padded), model.novelty(paths))
    assert_close(model.explain(padded), model.explain(paths))
    with pytest.raises(ValueError, match="has reached only step 2"):
        model.until(4).predict(padded[:1])
    assert mmd_test(padded[:6], padded[6:], permutations=9) == mmd_test(paths[:6], paths[6:], permutations=9)
    running = [RunningPathGP(each, TOTALS, views=["ending"]).predict(each)[0] for each in (padded, paths)]
    assert_close(*running, equal_nan=True)
    regressor = SignatureGPRegressor(views=["totals"], steps=0, random_state=0)
    assert_close(*(regressor.fit(each, TOTALS).predict(each) for each in (padded, paths)))


def test_only_rows_of_a_given_length_are_marked_and_only_by_rounding():
    plain = pack(SHORT)
    marked = pack(SHORT, length=5)
    assert_close(marked, plain, rtol=1e-14, atol=1e-300)
    assert torch.equal(plain[0, -2:], torch.tensor(SHORT[0][-1]))
    assert torch.equal(marked[1], plain[1])
    are_padded = [len(path) < 5 for path in SHORT]
    assert_close(Fade(2)(unpack(marked[are_padded], 2)), Fade(2)(unpack(plain[are_padded], 2)))


def test_a_curve_that_settles_is_not_taken_for_padding():
    curves = np.tanh(np.linspace(0.5, 1.5, 12)[:, None] * np.arange(50))[..., None]
    model = trained(ExactPathGP, curves)
    still_moving = curves + 1e-9 * np.eye(50)[:, -1:]
    assert_close(model.predict(curves), model.predict(still_moving), rtol=1e-5, atol=1e-5)


def test_a_models_kernel_takes_the_rows_that_the_model_packs():
    paths = np.random.default_rng(0).normal(size=(12, 8, 2))
    model = ExactPathGP(paths, paths[:, -1, 0])
    rows = model.pack([paths[0, :5], paths[1]])
    assert torch.equal(
        model.covar_module(rows).to_dense(),
        model.covar_module(torch.tensor(rows.tolist(), dtype=rows.dtype)).to_dense(),
    )


def test_a_still_end_that_fills_the_length_counts_in_a_stock_kernel_of_unequal_paths():
    rng = np.random.default_rng(0)
    paths = [rng.normal(size=(length, 2)) for length in rng.integers(5, 15, 20)]
    held = np.vstack([paths[0][:5], np.ones((9, 2))])
    moving = held + np.eye(14, 2, -13) * 1e-9
    gram = default_kernel(paths)(pack([held, moving, paths[1]], length=14)).to_dense()
    torch.testing.assert_close(gram[0], gram[1], rtol=1e-4, atol=0)
