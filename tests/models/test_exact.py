import copy
import gc
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import LinearKernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from linear_operator import to_dense
from scipy.stats import multivariate_normal
from torch.testing import assert_close

from gpsig import SignatureKernel, pack, signature_kernel, unpack
from gpsig.errors import NumericalError
from gpsig.gp.conditioning import Query
from gpsig.gp.covariances import Covariance, JointCovariance
from gpsig.gp.joint import JointQuery
from gpsig.models import ExactPathGP
from gpsig.transforms import Lags, TimeGrid
from tests.support.folders import STORED
from tests.support.path_data import LONE_SIGNATURE, pairs, textbook_posterior, walks

PATHS, TARGETS = walks(30)
TEST, TEST_TARGETS = walks(7, seed=1)
ROWS, TEST_ROWS = pack(PATHS, length=9), pack(TEST, length=9)
Y = TARGETS[:, 0]
SAMPLE = STORED / "exact_state.pt"


def fitted(paths=PATHS, targets=Y, steps=5, **options):
    return ExactPathGP(paths, targets, **options).fit(steps=steps, verbose=False)


@pytest.mark.parametrize("targets", [Y, Y[:, None], TARGETS * torch.tensor([1.0, 50.0])], ids=["flat", "column", "two"])
def test_posterior_is_the_textbook_one(targets):
    model = fitted(targets=targets)
    expected_mean, covariance = textbook_posterior(model, ROWS, targets, TEST_ROWS)
    mean, variance = model.predict(TEST)
    assert mean.shape == variance.shape == (7, *targets.shape[1:])
    assert_close(mean.view(7, -1), expected_mean)
    assert_close(variance.view(7, -1), covariance.diagonal().view(-1, 7).T)
    assert_close(model(TEST_ROWS).covariance_matrix, covariance)
    noisy = variance.view(7, -1) + model.likelihood.variance
    assert_close(model.predict(TEST, observation_noise=True)[1].view(7, -1), noisy)
    assert_close(model.likelihood(model(TEST)).variance.view(7, -1), noisy)
    assert_close(model.posterior(TEST, output_indices=[-1]).variance[:, 0], covariance.diagonal()[-7:])


@pytest.mark.parametrize("targets", [Y[:, None], TARGETS])
def test_marginal_likelihood_matches_scipy_with_one_gram_and_one_factor(targets, solved, monkeypatch):
    model = ExactPathGP(PATHS, targets, likelihood=None if targets.shape[1] == 1 else GaussianLikelihood())
    with torch.no_grad():
        gram = model.covar_module(ROWS).to_dense()
        columns = zip(targets.T, model.target_centre, model.target_scale, model.likelihood.variance, strict=True)
        expected = sum(
            multivariate_normal(np.full(30, c), gram * s**2 + v * torch.eye(30)).logpdf(y) for y, c, s, v in columns
        )
    factored, factor = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda a, **k: factored.append(a.numel()) or factor(a, **k))
    solved.clear()
    assert model.likelihood(model(ROWS)).log_prob(model.train_targets).item() == pytest.approx(expected)
    assert factored == [900] and pairs(solved) == 30 * 29 // 2


@pytest.mark.parametrize("targets", [Y, TARGETS])
def test_marginal_likelihood_gradients_match_torch(targets):
    model = ExactPathGP(PATHS, targets)
    observed, values = model.likelihood(model(ROWS)), torch.stack([targets, -targets]).requires_grad_()
    plain = torch.distributions.MultivariateNormal(observed.loc, observed.covariance_matrix)
    densities = (observed.log_prob(values), plain.log_prob(values.view(2, 30, -1).mT.flatten(1)))
    inputs = (values, *model.parameters())
    assert_close(*(torch.autograd.grad(both[0] + 3 * both[1], inputs, retain_graph=True) for both in densities))


def test_leave_one_out_matches_leaving_one_out():
    model = fitted(targets=TARGETS)
    mean, variance = model.leave_one_out()
    for i in (0, 17):
        rest = torch.arange(30) != i
        expected, covariance = textbook_posterior(model, ROWS[rest], TARGETS[rest], ROWS[[i]])
        assert_close(mean[i], expected[0])
        assert_close(variance[i], covariance.diagonal() + model.likelihood.variance)


def test_fit_learns_and_shows_progress(capsys):
    (paths, targets), (test, truth) = walks(80), walks(60, seed=1)
    mean, variance = ExactPathGP(paths, targets[:, 0]).fit().predict(test, observation_noise=True)
    error = mean - truth[:, 0]
    assert error.std() < 0.25 * truth[:, 0].std()
    assert (error.abs() < 1.645 * variance.sqrt()).double().mean() > 0.75
    assert "Fitting" in capsys.readouterr().err


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_units_do_not_matter(unit):
    def converted(paths):
        return [path * [1e-9, 1e4] + [0, 1e9] for path in paths]

    plain, model = fitted(), fitted(converted(PATHS), Y * unit)
    mean, variance = model.predict(converted(TEST))
    assert_close((mean / unit, variance / unit**2), plain.predict(TEST))
    base = torch.randn(3, 7, dtype=torch.float64)
    assert_close(model(converted(TEST)).rsample(base_samples=base) / unit, plain(TEST).rsample(base_samples=base))


def test_every_form_of_the_same_data_gives_the_same_model():
    expected = fitted().predict(TEST)
    assert_close(fitted(pack(PATHS, length=15).numpy(), Y.tolist(), channels=2).predict(TEST_ROWS), expected)
    assert_close(fitted(list(map(torch.as_tensor, PATHS))).predict(pack(TEST, length=20)), expected)
    model = fitted([pd.DataFrame(path, columns=["a", "b"]) for path in PATHS], pd.Series(Y.numpy()))
    assert_close(model.predict([pd.DataFrame(path[:, ::-1], columns=["b", "a"]) for path in TEST]), expected)
    assert_close(model(torch.as_tensor(TEST[2])[None]).mean, expected[0][2:3])
    assert_close(model.predict(TEST[2:3])[0], expected[0][2:3])


def test_longer_test_paths_and_chunks(monkeypatch):
    model, (longer, _) = fitted(), walks(5, seed=2, lengths=(12, 20))
    expected = textbook_posterior(model, pack(PATHS, length=20), Y, pack(longer, length=20))[0][:, 0]
    monkeypatch.setattr("gpsig.models.base.CHUNK_ENTRIES", 60)
    assert_close(model.predict(longer)[0], expected)


def test_one_channel_gets_a_clock_and_given_times_do_not():
    early, late = [0, 1, 0, 0, 0.1], [0, 0, 0, 1, 0.1]  # one signature, without time
    assert ExactPathGP([early, late], [0, 1]).predict([early, late])[0].diff() > 0.5
    timed = ExactPathGP([early, late], [0, 1], times=range(5))
    assert timed.covar_module.base_kernel.signature.static_kernel.base_kernel.ard_num_dims == 2
    with pytest.raises(ValueError, match="Pass times="):
        timed.predict(np.ones((2, 4)))


@pytest.mark.parametrize(
    ("paths", "targets"),
    [
        ([np.c_[path, np.full(len(path), 0.1)] for path in PATHS], Y),
        (PATHS + PATHS, torch.cat([Y, Y])),
        (PATHS, torch.full((30,), 0.1)),
        (PATHS[:1], Y[:1]),
        ([path[:1] for path in PATHS], Y),
        ([path[: i % 3 + 1] for i, path in enumerate(PATHS)], Y),
        (np.ones((30, 4)), Y),
        (walks(6, channels=1345)[0], Y[:6]),
    ],
    ids=["constant channel", "duplicates", "constant target", "one path", "points", "short", "constant", "wide"],
)
def test_awkward_data_fits(paths, targets):
    mean, variance = fitted(paths, targets, steps=15).predict(paths)
    assert (mean - targets).square().mean() <= targets.var(correction=0) * 1.01 + 1e-12
    assert (variance > 0).all() and variance.isfinite().all()


def laplace(x, y):
    return (-(x[..., :, None, :] - y[..., None, :, :]).abs().sum(-1)).exp()


@pytest.mark.parametrize("static", [None, LinearKernel(), MaternKernel(1.5) * RBFKernel() + LinearKernel(), laplace])
def test_the_amplitude_starts_where_training_works(static):
    model = ExactPathGP([1e6 * path for path in PATHS], Y, static_kernel=static, transform=Lags(1))
    kernel = model.covar_module.base_kernel
    features = kernel.transform(unpack(1e6 * ROWS, 2))
    assert 2 < signature_kernel(features, features, kernel.static_kernel, order=2).log().median() < 5
    before = model.leave_one_out()[0]
    after = model.fit(steps=8, verbose=False).leave_one_out()[0]
    assert (after - Y).norm() < (before - Y).norm()


def test_own_static_kernel_sees_the_users_channels_and_time_still_counts():
    first_only = fitted(static_kernel=RBFKernel(active_dims=[0]))
    assert_close(first_only.predict([path * [1, -3] for path in TEST]), first_only.predict(TEST))
    early, late = [0, 1, 0, 0, 0.1], [0, 0, 0, 1, 0.1]
    model = ExactPathGP([early, late], [0, 1], static_kernel=RBFKernel(ard_num_dims=1))
    assert model.predict([early, late])[0].diff() > 0.5


def test_own_kernel_is_untouched_and_takes_any_length(solved):
    first, second = (SignatureKernel(lift, channels=2, order=2) for lift in (RBFKernel(), LinearKernel()))
    model = ExactPathGP(ROWS, Y, channels=2, covar_module=ScaleKernel(first) + first * second, standardize=False)
    assert not solved and model.target_scale == 1
    assert_close(model.predict(pack(TEST, length=13))[0], textbook_posterior(model, ROWS, Y, TEST_ROWS)[0][:, 0])


@pytest.mark.parametrize("fixed", [False, True])
def test_own_likelihood_is_in_the_targets_units(fixed):
    noise = torch.linspace(1, 9, 30, dtype=torch.float64) if fixed else 4.0
    likelihood = FixedNoiseGaussianLikelihood(noise) if fixed else GaussianLikelihood().double().initialize(noise=noise)
    model = ExactPathGP(PATHS, 10 * Y, likelihood=likelihood)
    gram = model.covar_module(ROWS).to_dense().detach() * model.target_scale**2 + noise * torch.eye(30)
    expected = multivariate_normal(np.full(30, 10 * Y.mean()), gram).logpdf(10 * Y)
    assert likelihood(model(ROWS)).log_prob(10 * Y).item() == pytest.approx(expected)
    mean = textbook_posterior(model, ROWS, 10 * Y, TEST_ROWS, noise * torch.eye(30))[0]
    assert_close(model.predict(TEST)[0], mean[:, 0])


@pytest.mark.parametrize("targets", [Y, TARGETS])
def test_cholesky_whatever_the_settings(targets):
    def results():
        torch.manual_seed(0)
        model = ExactPathGP(PATHS, targets)
        mll = ExactMarginalLogLikelihood(model.likelihood, model)(model(ROWS), targets)
        return mll, *model.predict(TEST), model(TEST).sample(), model(TEST).log_prob(model(TEST).mean)

    expected, settings = results(), gpytorch.settings
    with settings.max_cholesky_size(0), settings.fast_computations(True, True, True), settings.fast_pred_var():
        assert_close(results(), expected, rtol=0, atol=0)


def test_no_pair_is_solved_twice_or_unread(solved):
    model = ExactPathGP(PATHS, TARGETS)
    solved.clear()
    model.predict(TEST)
    assert pairs(solved) == 30 * 29 // 2 + 30 * 7
    model.leave_one_out(), model.predict(PATHS)
    assert pairs(solved) == 0
    posterior = model.posterior(TEST_ROWS, observation_noise=True)
    assert posterior.variance.shape == (7, 2) and pairs(solved) == 30 * 7
    posterior.rsample(), posterior.distribution.covariance_matrix
    assert pairs(solved) == 7 * 6 // 2


def test_predictions_follow_changed_parameters_and_data():
    model = fitted()
    model.predict(TEST)
    model.likelihood.noise = 0.5
    assert_close(model.predict(TEST)[0], textbook_posterior(model, ROWS, Y, TEST_ROWS)[0][:, 0])
    model.set_train_data(ROWS[:9], Y[:9], strict=False)
    assert_close(model.predict(TEST)[0], textbook_posterior(model, ROWS[:9], Y[:9], TEST_ROWS)[0][:, 0])


@pytest.mark.parametrize("failure", [NumericalError, KeyboardInterrupt])
def test_a_failed_step_loses_nothing(failure, monkeypatch):
    model, calls, forward = ExactPathGP(PATHS, Y, **LONE_SIGNATURE), [], SignatureKernel.forward

    def failing(*args, **kwargs):
        calls.append(None)
        if len(calls) == 4:
            raise failure
        return forward(*args, **kwargs)

    expected = ExactPathGP(PATHS, Y, **LONE_SIGNATURE).fit(steps=3, calibrate=False, verbose=False)
    monkeypatch.setattr(SignatureKernel, "forward", failing)
    if failure is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            model.fit(verbose=False)
        assert_close(model.predict(TEST), expected.predict(TEST))
    else:
        assert model.fit(steps=12, verbose=False).likelihood.noise < expected.likelihood.noise


def test_copies_state_and_dtype():
    model = fitted()
    expected = model.predict(TEST)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin.predict(TEST), expected)
    other = ExactPathGP([3 * path[::2] for path in PATHS], -Y)
    other.load_state_dict(model.state_dict(), strict=False)
    other.set_train_data(ROWS, Y, strict=False)
    assert_close(other.predict(TEST), expected)
    assert_close(other.fit(steps=4, verbose=False).predict(TEST), model.fit(steps=4, verbose=False).predict(TEST))
    flat = flat_model()
    assert_close(flat.predict(TEST_ROWS)[0].float(), flat.float().predict(TEST_ROWS)[0])


def test_stored_state_still_loads():
    stored, model = torch.load(SAMPLE)["content"], ExactPathGP(PATHS, Y)
    model.load_state_dict(stored["state"])
    assert_close(model.predict(TEST)[0], stored["mean"])


def flat_model():
    return ExactPathGP(ROWS, Y, channels=2, covar_module=RBFKernel())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ExactPathGP(PATHS, Y[:5]), "30 paths"),
        (lambda: ExactPathGP(PATHS, Y.where(Y[3] != Y, torch.nan)), "target of path 3"),
        (lambda: ExactPathGP(ROWS, Y, channels=4), "whole points"),
        (lambda: ExactPathGP(ROWS / 0, Y, channels=2), "Row 0"),
        (lambda: ExactPathGP(PATHS, Y, transform=TimeGrid(9)), "needs one length"),
        (lambda: ExactPathGP(ROWS, Y, channels=2, transform=TimeGrid(9)).predict(ROWS[:, :8]), "exactly 9"),
        (lambda: ExactPathGP(PATHS, Y, covar_module=RBFKernel(), transform=Lags()), "transform would be ignored"),
        (lambda: ExactPathGP(PATHS, Y).predict(PATHS[0]), "single path"),
        (lambda: ExactPathGP(PATHS, Y).predict(unpack(ROWS, 2).mT), "swap the last two axes"),
        (lambda: flat_model().predict(ROWS[:, :8]), "one width"),
        (lambda: ExactPathGP(PATHS, Y).predict(TEST, times=range(9)), "trained without times"),
        (lambda: ExactPathGP(PATHS, Y).fit(steps=-1), "steps must be"),
        (lambda: ExactPathGP(PATHS, Y).fit(lr=0), "lr must be"),
        (lambda: flat_model().condition_on_observations(ROWS[:2], [1, np.nan]), "target of path 1"),
        (lambda: flat_model().condition_on_observations(ROWS[:2], Y[:2], noise=[1, -1]), "noise of path 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_columns_of_targets_are_matched_by_name_when_conditioning():
    table = pd.DataFrame(TARGETS.numpy(), columns=["rise", "area"])
    model = ExactPathGP(PATHS, table)
    expected = model.condition_on_observations(TEST, TARGETS[:7]).predict(TEST)
    assert_close(model.condition_on_observations(TEST, table[["area", "rise"]][:7]).predict(TEST), expected)


def test_a_change_of_dtype_drops_the_cached_factor_and_a_move_to_the_same_device_keeps_it(solved):
    model = ExactPathGP(PATHS, Y)
    model.predict(TEST)
    solved.clear()
    model.to("cpu").predict(TEST)
    assert pairs(solved) == 30 * 7
    # The way back changes no parameter's value, so only the dtype shows that the factor is stale.
    for dtype in (torch.float32, torch.float64):
        assert model.to(dtype).predict(TEST)[0].dtype == dtype
        assert pairs(solved) == 30 * 29 // 2 + 30 * 7


def test_a_singular_covariance_is_factored_with_jitter_in_the_targets_units():
    covariance = ExactPathGP(PATHS, Y * 1e-12).eval()(TEST * 3).lazy_covariance_matrix
    with gpytorch.settings.max_cholesky_size(0), gpytorch.settings.fast_computations(True, True, True):
        roots = [covariance.root_decomposition().root, covariance.cholesky()]
    for root in map(to_dense, roots):
        assert torch.equal(root, root.tril())
        assert_close(1e24 * root @ root.T, 1e24 * covariance.to_dense())


def test_training_mode_refuses_other_paths():
    with pytest.raises(RuntimeError, match=r"Call eval\(\)"):
        ExactPathGP(PATHS, Y)(TEST)


def test_arithmetic_on_several_outputs_keeps_their_order():
    model = fitted(targets=TARGETS * torch.tensor([1.0, 50.0]))
    posterior = model(TEST)
    assert_close((posterior * 2).variance, 4 * posterior.variance)
    assert_close(posterior[:, 1].variance, posterior.variance[:, 1])
    assert_close(model.likelihood(posterior[:3]).variance, model.likelihood(posterior).variance[:3])


@pytest.mark.parametrize(("targets", "kinds"), [(Y, {Covariance, Query}), (TARGETS, {JointCovariance, JointQuery})])
def test_matrices_are_freed_without_the_garbage_collector(targets, kinds):
    def classes_alive():
        return set(map(type, gc.get_objects())) & kinds

    model = ExactPathGP(PATHS, targets)
    gc.collect()
    gc.disable()
    try:
        model.fit(steps=2, verbose=False).predict(TEST)
        posterior = model(TEST)
        assert classes_alive() == kinds
        del posterior
        assert not classes_alive()
    finally:
        gc.enable()


def test_too_many_paths_are_refused_at_once():
    with pytest.raises(MemoryError, match="VariationalPathGP"):
        ExactPathGP(torch.zeros(2_000_000, 2), torch.zeros(2_000_000))


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu():
    model = fitted(targets=TARGETS)
    expected = model.predict(TEST)
    assert_close(model.cuda().predict(TEST), expected, check_device=False)
    assert_close(fitted(ROWS.cuda(), TARGETS, channels=2).predict(TEST), expected, check_device=False)
