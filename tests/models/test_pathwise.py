"""Functions drawn by BoTorch's pathwise samplers, against the posterior that they are drawn from."""

import numpy as np
import pytest
import torch
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.acquisition.utils import get_optimal_samples
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling.pathwise import draw_matheron_paths, get_matheron_path_model
from torch.testing import assert_close

from gpsig import default_kernel, pack
from gpsig.models import ExactPathGP, VariationalPathGP

PATHS = np.random.default_rng(0).normal(size=(26, 4, 2)).cumsum(1)
ENDS = 10 + 3 * PATHS[:20, -1]
ONE_KERNEL = {"views": ["path"], "length": None}
KINDS = np.array([["A"], ["B"]] * 13)


def stock(targets):
    batch_shape = targets.shape[1:] if targets.shape[1] > 1 else ()
    kernel = default_kernel(PATHS[:20], batch_shape=batch_shape, **ONE_KERNEL)
    return SingleTaskGP(pack(PATHS[:20]), torch.tensor(targets), covar_module=kernel)


MODELS = {
    "exact": lambda: ExactPathGP(PATHS[:20], ENDS[:, 0]),
    "outputs": lambda: ExactPathGP(PATHS[:20], ENDS, **ONE_KERNEL),
    "covariates": lambda: ExactPathGP(PATHS[:20], ENDS[:, 0], covariates=KINDS[:20], **ONE_KERNEL),
    "variational": lambda: VariationalPathGP(PATHS[:20], ENDS[:, 0], inducing=8).fit_posterior(verbose=False),
    "classes": lambda: VariationalPathGP(PATHS[:20], np.arange(20) % 3, likelihood="multiclass", **ONE_KERNEL),
    "stock": lambda: stock(ENDS[:, :1]),
    "stock outputs": lambda: stock(ENDS),
}


@pytest.mark.parametrize("name", MODELS)
def test_draws_have_the_posteriors_moments(name):
    model = MODELS[name]()
    paths = np.concatenate([PATHS[19:], 1.05 * PATHS[-1:]])  # a training path, new ones, and two that are alike
    rows = model.pack(paths, covariates=KINDS[[*range(19, 26), 25]]) if name == "covariates" else pack(paths)
    posterior = model.posterior(rows)
    functions = get_matheron_path_model(model, torch.Size([3000]))
    draws = functions(rows).detach()
    spread = posterior.variance.detach().sqrt()
    assert ((draws.mean(0) - posterior.mean).abs() < 0.1 * spread).all()
    assert_close(draws.std(0), spread, rtol=0.06, atol=0)
    exact = posterior.rsample(torch.Size([3000])).detach()
    assert_close(draws.flatten(1).T.corrcoef(), exact.flatten(1).T.corrcoef(), rtol=0, atol=0.25)
    assert_close(functions(rows[2:3]).detach(), draws[:, 2:3])


def test_a_draw_has_a_gradient_and_outlives_changes_to_its_model():
    model = MODELS["outputs"]()
    function = draw_matheron_paths(model, torch.Size([]))
    rows = pack(PATHS[20:21])
    before = function(rows)
    model.target_scale.mul_(2)
    assert_close(function(rows), before)
    assert torch.autograd.gradcheck(function, rows.requires_grad_(), atol=1e-4, fast_mode=True)


def test_thompson_sampling_and_sampled_optima_find_the_high_end():
    model = ExactPathGP(PATHS[:20], ENDS[:, 0], views=["ending"]).fit(verbose=False)
    bounds = torch.tensor([[-2.0] * 8, [2.0] * 8], dtype=torch.float64)
    chosen, _ = optimize_acqf(PathwiseThompsonSampling(model), bounds, q=2, num_restarts=1, raw_samples=16)
    optima, values = get_optimal_samples(model, bounds, num_optima=2, raw_samples=16, num_restarts=1)
    assert (torch.cat([chosen, optima])[:, -2] > 1.5).all() and (values > 14).all()


def test_a_stock_model_with_no_path_kernel_keeps_botorchs_own_features():
    model = SingleTaskGP(torch.rand(5, 2).double(), torch.rand(5, 1).double())
    assert type(draw_matheron_paths(model, torch.Size([2]))["prior_paths"]).__module__.startswith("botorch")


def test_draws_at_shorter_paths_are_as_correlated_as_the_posterior():
    model = ExactPathGP(PATHS[:20], ENDS[:, 0])
    rows = model.pack(PATHS[20:, :2])
    torch.manual_seed(0)
    with torch.no_grad():
        covariance = model.posterior(rows).distribution.covariance_matrix
        found = draw_matheron_paths(model, torch.Size([2000]))(rows).T.corrcoef()
    assert_close(found, covariance / covariance.diag().sqrt() / covariance.diag().sqrt()[:, None], atol=0.15, rtol=0)
