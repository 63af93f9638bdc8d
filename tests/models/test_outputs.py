"""Several outputs: a signal and a noise for each, their correlations, and missing targets."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy.stats import multivariate_normal
from torch.testing import assert_close

from gpsig import pack
from gpsig.models import ExactPathGP, OutputCovariance, VariationalPathGP
from gpsig.storage import files
from tests.models.variational.worker import interrupted_after
from tests.support.folders import STORED
from tests.support.path_data import LONE_SIGNATURE, pairs, textbook_posterior, textbook_prior, walks

PATHS, TWO = walks(14, lengths=(4, 4))
ROWS, NEW = pack(PATHS), pack(walks(5, seed=1, lengths=(4, 4))[0])
COMPLETE = torch.column_stack([TWO, TWO.sum(1).sin()]) * torch.tensor([1.0, 30.0, 0.1]) + 5
GAPS = COMPLETE.clone()
GAPS[::2, 1] = GAPS[3] = GAPS[4:7, 2] = torch.nan
TARGETS = pytest.mark.parametrize("targets", [COMPLETE, GAPS], ids=["complete", "gaps"])
KINDS = pytest.mark.parametrize("kind", [ExactPathGP, VariationalPathGP])


def correlated(targets, kind=ExactPathGP, **options):
    model = kind(PATHS, targets, **options)
    model.output_covariance.variance = [0.5, 1.0, 2.0]
    model.output_covariance.correlation = [[1, 0.6, -0.3], [0.6, 1, 0.2], [-0.3, 0.2, 1]]
    model.likelihood.noise = torch.tensor([0.3, 0.01, 0.1]).double()
    model.likelihood.correlation = [[1, -0.5, 0.1], [-0.5, 1, 0.4], [0.1, 0.4, 1]]
    return model.eval() if kind is ExactPathGP else model.fit_posterior(verbose=False)


def noise_of(model, count):
    return torch.kron(model.likelihood.covariance, torch.eye(count))


def assert_distribution(distribution, mean, covariance):
    assert_close(distribution.mean, mean)
    assert_close(distribution.variance, covariance.diagonal().view(-1, len(mean)).T)
    assert_close(distribution.covariance_matrix, covariance)


@TARGETS
def test_the_posterior_is_the_textbook_one_from_one_gram(targets, solved):
    model = correlated(targets)
    solved.clear()
    model.predict(NEW)
    assert pairs(solved) == 14 * 13 // 2 + 14 * 5
    mean, covariance = textbook_posterior(model, ROWS, targets, NEW)
    assert_distribution(model(NEW), mean, covariance)
    for noisy in model.likelihood(model(NEW)), model.posterior(NEW, observation_noise=True).distribution:
        assert_distribution(noisy, mean, covariance + noise_of(model, 5))
    chosen = [*range(10, 15), *range(5)]
    assert_distribution(model.posterior(NEW, [2, 0]).distribution, mean[:, [2, 0]], covariance[chosen][:, chosen])
    assert_close(model.posterior(NEW, [1]).distribution.covariance_matrix, covariance[5:10, 5:10])
    assert_close(model(torch.stack([NEW, NEW.flip(0)])).covariance_matrix[0], covariance)


@TARGETS
@pytest.mark.parametrize("make", [correlated, lambda targets: ExactPathGP(PATHS, targets)], ids=["set", "start"])
def test_the_marginal_likelihood_and_its_gradients(targets, make):
    model = make(targets).train()
    mean, covariance = textbook_prior(model, ROWS)
    values = targets.T.flatten()
    kept = ~values.isnan()
    covariance = (covariance + noise_of(model, 14))[kept][:, kept]
    expected = torch.distributions.MultivariateNormal(mean[kept], covariance).log_prob(values[kept])
    found = model.likelihood(model(ROWS)).log_prob(targets)
    assert found.item() == pytest.approx(
        multivariate_normal(mean[kept].detach(), covariance.detach()).logpdf(values[kept])
    )
    assert_close(*(torch.autograd.grad(each, list(model.parameters())) for each in (found, expected)))
    assert_close(model.likelihood(model(ROWS)).log_prob(targets.expand(2, -1, -1)), expected.expand(2))


def test_the_search_reports_gpytorchs_objective_with_missing_targets(capsys, monkeypatch):
    monkeypatch.setattr("gpsig.models.outputs.LEAST_PATHS", 0)
    model = correlated(GAPS, **LONE_SIGNATURE).train()  # whose first step is the first that is shown
    loss = -ExactMarginalLogLikelihood(model.likelihood, model)(model(ROWS), GAPS)
    model.fit(steps=1)
    assert f"loss={loss.item():.4f}" in capsys.readouterr().err


@TARGETS
@pytest.mark.parametrize("told", [False, True])
def test_leave_one_out_leaves_out_whole_paths(targets, told):
    model = correlated(targets)
    rows, noise = ROWS, noise_of(model, 14)
    if told:
        model = model.condition_on_observations(NEW[:1], COMPLETE[:1], noise=0.5)
        rows, targets, noise = torch.cat([ROWS, NEW[:1]]), model.train_targets, with_told_noise(model, 14, [[0.5] * 3])
    mean, variance = model.leave_one_out()
    for path in (1, 4):
        rest = torch.arange(len(rows)) != path
        others = rest.repeat(3)
        expected, covariance = textbook_posterior(
            model, rows[rest], targets[rest], rows[[path]], noise[others][:, others]
        )
        assert_close(mean[path], expected[0] + 0 * targets[path], equal_nan=True)
        assert_close(
            variance[path], covariance.diagonal() + model.likelihood.variance + 0 * targets[path], equal_nan=True
        )


def with_told_noise(model, count, variances):
    variances = torch.as_tensor(variances).double()
    is_usual = torch.arange(count + len(variances)) < count
    told = torch.cat([torch.zeros(count, 3), variances]).T.flatten()
    return torch.kron(model.likelihood.covariance, is_usual.double().diag()) + told.diag()


@TARGETS
def test_conditioning_with_gaps_and_known_noise(targets):
    variances = torch.tensor([[0.1, 2.0, 0.01], [0.2, 9.0, 0.001]]).double()
    model = correlated(targets).condition_on_observations(NEW[:1], GAPS[:1])
    model = model.condition_on_observations(NEW[1:3], GAPS[4:6], noise=variances)
    seen = torch.cat([targets, GAPS[:1], GAPS[4:6]])
    expected = textbook_posterior(model, torch.cat([ROWS, NEW[:3]]), seen, NEW, with_told_noise(model, 15, variances))
    assert_distribution(model(NEW), *expected)
    assert_distribution(model.train().eval()(NEW), *expected)


@TARGETS
def test_conditioning_the_variational_model_is_bayes_rule(targets):
    model = correlated(targets, VariationalPathGP)
    joint = model(NEW)
    mean, covariance = joint.mean.T.flatten(), joint.covariance_matrix
    assert_close(covariance.diagonal(), joint.variance.T.flatten())
    seen = [0, 10]  # outputs 0 and 2 of the first path
    noisy = (covariance + noise_of(model, 5))[seen][:, seen]
    gain = torch.linalg.solve(noisy, covariance[seen]).T
    expected = (mean + gain @ (GAPS[0, [0, 2]] - mean[seen])).view(3, 5).T, covariance - gain @ covariance[seen]
    conditioned = model.condition_on_observations(NEW[:1], GAPS[:1])
    assert_distribution(conditioned(NEW), *expected)
    assert_distribution(conditioned.train().eval()(NEW), *expected)


@TARGETS
def test_with_every_path_inducing_each_variational_output_is_an_exact_gp(targets):
    exact = correlated(targets)
    exact.output_covariance.correlation = exact.likelihood.correlation = torch.eye(3)
    exact.mean_module.constant = 0.4
    parts = {"covar_module": exact.covar_module, "mean_module": exact.mean_module}
    model = VariationalPathGP(PATHS, targets, inducing=PATHS, **parts)
    model.output_covariance.variance = exact.output_covariance.variance
    model.likelihood.noise = exact.likelihood.noise
    assert_close(model.fit_posterior(batch_size=5, verbose=False).predict(NEW), exact.predict(NEW), rtol=1e-3, atol=0)


@KINDS
@pytest.mark.parametrize("most_factored", [0, 1000])
@pytest.mark.parametrize("prior", [False, True])
def test_draws_have_the_joint_covariance(kind, most_factored, prior, monkeypatch):
    monkeypatch.setattr("gpsig.gp.covariances.MOST_FACTORED", most_factored)
    model = correlated(GAPS, kind)
    latent = model.forward(NEW) if prior else model(NEW)
    for distribution in latent, model.likelihood(latent), latent.of_outputs([2, 0]):
        errors = ((distribution.sample(torch.Size([40_000])) - distribution.mean) / distribution.stddev).mT.flatten(1)
        std = distribution.stddev.T.flatten()
        assert_close(errors.T @ errors / 40_000, distribution.covariance_matrix / std / std[:, None], rtol=0, atol=0.03)


def test_many_joint_draws_need_no_matrix_larger_than_a_gram(monkeypatch):
    monkeypatch.setattr("gpsig.runtime.memory.free_memory", lambda device: 10**8)
    posterior = ExactPathGP(PATHS, COMPLETE.repeat(1, 10)).posterior(walks(200)[0], observation_noise=True)
    assert posterior.rsample(torch.Size([2])).shape == (2, 200, 30)
    with pytest.raises(MemoryError, match="30 correlated outputs at 200 paths"):
        posterior.distribution.log_prob(posterior.mean)


def test_draws_at_the_first_paths_do_not_depend_on_later_ones():
    model, base = correlated(GAPS), torch.randn(4, 5, 3, dtype=torch.float64)
    first, every = (model.posterior(NEW[:n]).rsample_from_base_samples((4,), base[:, :n].clone()) for n in (2, 5))
    assert_close(first, every[:, :2])


def horizons(count, seed):
    """A random walk's past, its next three values, and an output of pure noise."""
    rng = np.random.default_rng(seed)
    series = rng.normal(size=(count, 9)).cumsum(1)
    return series[:, :6], np.c_[series[:, 6:], rng.normal(size=count)]


@KINDS
def test_a_fit_gives_each_output_honest_intervals_and_coherent_draws(kind):
    (paths, targets), (test, truth) = horizons(150, 0), horizons(600, 1)
    targets[::3, 1] = np.nan
    model = kind(paths, targets, **({} if kind is ExactPathGP else {"inducing": 24})).fit(verbose=False)
    mean, variance = model.predict(test, observation_noise=True)
    covered = ((mean - torch.tensor(truth)).abs() < 1.645 * variance.sqrt()).double().mean(0)
    assert covered.min() > 0.83 and covered.max() < 0.97
    draws = model.posterior(test[:1], observation_noise=True).rsample(torch.Size([5000]))[:, 0]
    # The best forecast is the last value. Its errors are correlated by 0.6 to 0.8, and the noise's by chance alone.
    errors = pd.DataFrame(targets - paths[:, -1:] * [1, 1, 1, 0])
    assert_close(draws.T.corrcoef(), torch.tensor(errors.corr().to_numpy()), rtol=0, atol=0.15)


def test_many_outputs_that_share_their_noise_do_not_bend_the_kernel():
    series = np.random.default_rng(0).normal(size=(500, 22)).cumsum(1)
    past, future = series[:, :10], series[:, 10:]
    mean, variance = (
        ExactPathGP(past[:100], future[:100]).fit(verbose=False).predict(past[100:], observation_noise=True)
    )
    errors = mean.numpy() - future[100:]
    assert (errors.std(0) < 1.25 * np.sqrt(np.arange(1, 13))).all()  # the least that is possible, by a quarter
    assert (abs(errors) < 1.645 * variance.sqrt().numpy()).mean() > 0.83


@KINDS
def test_a_fit_starts_from_a_noise_that_was_set_and_leaves_a_frozen_one(kind):
    options = {"steps" if kind is ExactPathGP else "epochs": 1, "verbose": False}
    given, frozen = (kind(PATHS, GAPS, depth=2) for _ in range(2))
    given.likelihood.noise = 3.0
    frozen.likelihood.requires_grad_(False)
    assert given.fit(**options).likelihood.noise.tolist() == pytest.approx([3] * 3, rel=0.05)
    assert frozen.fit(**options).likelihood.noise.tolist() == pytest.approx([0.05] * 3)


def test_few_paths_for_many_outputs_keep_their_intervals_and_their_coherence():
    series = np.random.default_rng(100).normal(size=(400, 34)).cumsum(1)
    past, future = series[:, :10], series[:, 10:]
    model = ExactPathGP(past[:60], future[:60]).fit(verbose=False).fit(steps=5, verbose=False)
    mean, variance = model.predict(past[100:], observation_noise=True)
    assert (abs(mean.numpy() - future[100:]) < 1.645 * variance.sqrt().numpy()).mean() > 0.82
    draws = model.posterior(past[-1:], observation_noise=True).rsample(torch.Size([2000]))[:, 0]
    assert draws.T.corrcoef()[11, 23].item() == pytest.approx(np.sqrt(12 / 24), abs=0.2)


def test_conditioning_on_no_path_changes_nothing():
    model = correlated(GAPS)
    assert_close(model.condition_on_observations(NEW[:0], GAPS[:0]).predict(NEW), model.predict(NEW))


def test_a_scarce_output_learns_from_a_plentiful_one():
    (paths, targets), (test, truth) = walks(80), walks(60, seed=1)
    both = torch.column_stack([targets[:, 1], 3 * targets[:, 1]])
    both[8:, 1] = torch.nan
    together = ExactPathGP(paths, both).fit(verbose=False).predict(test)[0][:, 1]
    alone = ExactPathGP(paths[:8], both[:8, 1]).fit(verbose=False).predict(test)[0]
    assert (together - 3 * truth[:, 1]).norm() < 0.7 * (alone - 3 * truth[:, 1]).norm()


@pytest.mark.parametrize("least_paths", [0, 8])
def test_the_order_of_the_outputs_does_not_matter(least_paths, monkeypatch):
    monkeypatch.setattr("gpsig.models.outputs.LEAST_PATHS", least_paths)
    first, second = (
        ExactPathGP(PATHS, GAPS[:, order]).fit(steps=10, verbose=False) for order in ([0, 1, 2], [2, 0, 1])
    )
    assert_close(first.predict(NEW)[0][:, [2, 0, 1]], second.predict(NEW)[0])


@KINDS
def test_every_form_of_a_missing_target(kind):
    def predictions(targets):
        model = kind(PATHS, targets)
        return (model if kind is ExactPathGP else model.fit_posterior([(PATHS, targets)], verbose=False)).predict(NEW)

    array = GAPS.numpy()
    with_none = [[None if np.isnan(value) else value for value in row] for row in array]
    masked = np.ma.array(COMPLETE.numpy(), mask=np.isnan(array))
    for targets in with_none, masked, pd.DataFrame(array).astype("Float64"):
        assert_close(predictions(targets), predictions(GAPS))


def test_outputs_that_share_a_likelihood_may_be_missing():
    model = ExactPathGP(PATHS, GAPS, likelihood=GaussianLikelihood()).eval()
    assert_distribution(model(NEW), *textbook_posterior(model, ROWS, GAPS, NEW))


@KINDS
def test_copied_outputs_in_float32_fit(kind):
    model = kind(PATHS, GAPS[:, [0, 0, 1]]).float()
    mean, variance = model.fit(**{"steps" if kind is ExactPathGP else "epochs": 30}, verbose=False).predict(NEW)
    assert mean.dtype == torch.float32 and (variance > 0).all()
    assert_close(mean[:, 0], mean[:, 1], rtol=1e-2, atol=0)


def test_a_correlation_is_read_back_as_it_was_set():
    expected = torch.tensor([[1, 0.99, 0.5], [0.99, 1, 0.45], [0.5, 0.45, 1]], dtype=torch.float64)
    covariance = OutputCovariance(3).double()
    covariance.correlation = expected
    assert_close(covariance.correlation, expected)


def unmeasured():
    return pd.DataFrame({"titre": COMPLETE[:, 0], "purity": np.nan})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ExactPathGP(PATHS, unmeasured()), "Output 'purity' is missing for every path"),
        (lambda: VariationalPathGP(PATHS, unmeasured().to_numpy()), "Output 1 is missing for every path"),
        (lambda: ExactPathGP(PATHS, GAPS.nan_to_num(torch.inf)), "target of path 0 is infinite"),
        (lambda: VariationalPathGP(PATHS, GAPS, likelihood=MultitaskGaussianLikelihood(3)), "path 0 is missing"),
        (lambda: correlated(GAPS).condition_on_observations(NEW, COMPLETE[:5], noise=[1, 2]), "noise must end in"),
        (lambda: setattr(OutputCovariance(2), "correlation", [[1, 2], [2, 1]]), "positive semi-definite"),
        (lambda: setattr(OutputCovariance(2), "variance", [1, 0]), "above 0"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@KINDS
def test_a_state_of_the_first_release_predicts_as_it_did(kind):
    stored = torch.load(STORED / "several_outputs_states.pt")[kind.__name__]
    model = kind(PATHS, COMPLETE, **({} if kind is ExactPathGP else {"inducing": 5}))
    model.load_state_dict(stored["state"])
    assert_close(model.predict(NEW, observation_noise=True), (stored["mean"], stored["variance"]))
    assert_close(model(NEW).covariance_matrix, stored["covariance"])


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_outputs_that_shared_their_noise_goes_on(version, tmp_path):
    file = shutil.copy(STORED / f"several_outputs_checkpoint_v{version}.pt", tmp_path)
    stored = torch.load(file)["content"]["model"]
    settings = {"epochs": 3, "batch_size": 7, "checkpoint": file, "verbose": False}
    model = VariationalPathGP(PATHS, COMPLETE, inducing=5)
    with pytest.raises(KeyboardInterrupt), interrupted_after(2):
        model.fit(**settings)
    state = model.state_dict()
    assert_close({name: state[name] for name in stored}, {name: stored[name].expand_as(state[name]) for name in stored})
    model.fit(**settings)
    assert files.load(file, kind="checkpoint")["progress"]["steps"] == 6


def test_a_checkpoint_knows_which_targets_were_missing(tmp_path):
    settings = {"checkpoint": tmp_path / "run.pt", "verbose": False}
    VariationalPathGP(PATHS, GAPS).fit(epochs=1, **settings).fit(epochs=2, **settings)
    with pytest.raises(ValueError, match="checksum of the targets"):
        VariationalPathGP(PATHS, GAPS.nan_to_num()).fit(epochs=2, **settings)


def test_outputs_with_no_noise_do_not_lose_their_variance_to_rounding():
    paths = np.random.default_rng(0).normal(size=(400, 10, 2)).cumsum(1)
    targets = np.c_[paths[:, -1], paths[..., 0].mean(1), np.trapezoid(paths[..., 0], paths[..., 1])]
    mean, variance = (
        ExactPathGP(paths[:100], targets[:100]).fit(verbose=False).predict(paths[100:], observation_noise=True)
    )
    assert (abs(mean.numpy() - targets[100:]) < 1.645 * variance.sqrt().numpy()).mean(0).min() > 0.85
