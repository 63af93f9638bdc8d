"""A stock ExactGP above GPyTorch's limit for Cholesky, against the textbook's formulas in SciPy."""

import copy
import pickle

import numpy as np
import pytest
import torch
from botorch.models import KroneckerMultiTaskGP
from gpytorch import ExactMarginalLogLikelihood, settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import (
    IndexKernel,
    InducingPointKernel,
    Kernel,
    LCMKernel,
    LinearKernel,
    MultitaskKernel,
    RBFKernel,
    ScaleKernel,
)
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.models import ExactGP
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy, SGPRPredictionStrategy
from linear_operator.operators import LowRankRootLinearOperator
from scipy.linalg import cho_factor, cho_solve
from scipy.stats import multivariate_normal

from gpsig import SignatureKernel, pack
from gpsig.kernels.tree import dense_gram
from tests.support.oracles import assert_all_close, walks

TRAINING = 820
NOISE = 1e-3


def other():
    return RBFKernel(active_dims=[0])


WRAPPED = {
    "alone": lambda k: k,
    "scaled": ScaleKernel,
    "first in a product": lambda k: k * other(),
    "last in a product": lambda k: other() * k,
    "first in a sum": lambda k: k + LinearKernel(),
    "last in a sum": lambda k: ScaleKernel(other()) + ScaleKernel(k),
    "nested": lambda k: ScaleKernel(other() + other() * ScaleKernel(k)),
    "after a linear kernel in a sum": lambda k: LinearKernel() + k,
    "after a linear kernel in a product": lambda k: LinearKernel() * k,
    "scaled, after a linear kernel": lambda k: ScaleKernel(ScaleKernel(LinearKernel()) + k),
}


class Stock(ExactGP):
    def __init__(self, rows, targets, kernel):
        super().__init__(rows, targets, GaussianLikelihood().double().initialize(noise=NOISE))
        self.kernel = kernel.double()

    def forward(self, rows):
        return MultivariateNormal(rows.new_zeros(rows.shape[:-1]), self.kernel(rows))


@pytest.fixture(autouse=True)
def as_without_botorch():
    with settings.fast_computations(), settings.max_cholesky_size(800):
        yield


def problem(wrap, count=TRAINING):
    """The model, and rows and targets of which it has all but the last ten."""
    paths = walks(count + 10, 4, 2)
    rows = pack(paths)
    targets = paths[:, -1, 0] - paths[:, 0, 0]
    kernel = wrap(SignatureKernel(RBFKernel().initialize(lengthscale=2.0), channels=2, order=2))
    return Stock(rows[:count], targets[:count], kernel), rows, targets


@torch.no_grad()
def textbook_posterior(kernel, rows, targets, count):
    gram = dense_gram(kernel, rows).numpy()
    weights = cho_solve(cho_factor(gram[:count, :count] + NOISE * np.eye(count)), gram[:count, count:])
    mean = weights.T @ targets[:count].numpy()
    return [torch.tensor(mean), torch.tensor(gram[count:, count:] - gram[count:, :count] @ weights)]


@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_a_stock_gp_predicts_by_cholesky(wrap):
    model, rows, targets = problem(wrap)
    posterior = model.eval()(rows[TRAINING:])
    expected = textbook_posterior(model.kernel, rows, targets, TRAINING)
    assert_all_close([posterior.mean, posterior.covariance_matrix], expected, 1e-8)
    assert settings.max_cholesky_size.value() == 800 and settings.fast_pred_var.off()


@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_a_stock_gp_has_the_exact_marginal_likelihood(wrap):
    model, rows, targets = problem(wrap)
    rows, targets = rows[:TRAINING], targets[:TRAINING]
    found = ExactMarginalLogLikelihood(model.likelihood, model)(model(rows), targets) * TRAINING
    covariance = dense_gram(model.kernel, rows) + model.likelihood.noise * torch.eye(TRAINING)
    assert found.item() == pytest.approx(multivariate_normal(cov=covariance.detach()).logpdf(targets), rel=1e-8)
    by_torch = torch.distributions.MultivariateNormal(torch.zeros_like(targets), covariance).log_prob(targets)
    assert_all_close(*(torch.autograd.grad(each, list(model.parameters())) for each in (found, by_torch)), 1e-7)


def test_the_variance_has_the_slope_of_its_differences():
    model, rows, _ = problem(WRAPPED["last in a sum"])
    path = rows[-1:].clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda rows: model.eval()(rows).variance, path, atol=1e-7, fast_mode=True)


@torch.no_grad()
def test_copies_and_fantasies_keep_to_cholesky():
    model, rows, targets = problem(WRAPPED["last in a product"])
    model = pickle.loads(pickle.dumps(copy.deepcopy(model))).eval()
    model(rows[-1:])
    fantasy = model.get_fantasy_model(rows[TRAINING:-5], targets[TRAINING:-5])
    posterior = fantasy(rows[-5:])
    expected = textbook_posterior(model.kernel, rows, targets, TRAINING + 5)
    assert_all_close([posterior.mean, posterior.covariance_matrix], expected, 1e-8)


@torch.no_grad()
def test_the_training_gram_is_solved_for_the_first_prediction_only(solved):
    model, rows, _ = problem(ScaleKernel, count=40)
    assert model.eval()(rows[-2:-1]).variance > 0
    solved.clear()
    assert model(rows[-1:]).variance > 0
    assert sum(tile.pairs for tile in solved) < 2 * 40 + 10


def test_kernels_with_no_path_kernel_are_left_alone():
    rows = pack(walks(6, 4, 2))
    for kernel in (LinearKernel() + other(), other() * other(), ScaleKernel(other()), MultitaskKernel(other(), 2)):
        covariance = kernel.double()(rows)
        assert type(covariance) is LazyEvaluatedKernelTensor
        assert type(covariance.evaluate_kernel()).__module__.startswith("linear_operator")
    model = Stock(rows[:5], rows[:5, 0], other() + other()).eval()
    model(rows[5:])
    assert type(model.prediction_strategy) is DefaultPredictionStrategy


def test_inducing_points_keep_their_low_rank():
    model, rows, _ = problem(lambda k: k, count=20)
    model.kernel = InducingPointKernel(ScaleKernel(model.kernel), rows[:5].clone(), model.likelihood).double()
    assert isinstance(model.kernel(rows[:20]).evaluate_kernel(), LowRankRootLinearOperator)
    assert isinstance(ScaleKernel(model.kernel).double()(rows[:20]).evaluate_kernel(), LowRankRootLinearOperator)
    model.eval()(rows[20:])
    assert type(model.prediction_strategy) is SGPRPredictionStrategy


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("lift", [None, RBFKernel(), lambda u, v: u @ v.mT], ids=["none", "float32 module", "function"])
def test_a_prior_is_sampled_in_the_dtype_of_its_rows(lift, dtype):
    rows = pack(walks(4, 5, 2)).to(dtype)
    covariance = SignatureKernel(lift, channels=2)(rows)
    draws = MultivariateNormal(rows.new_zeros(4), covariance).sample(torch.Size([40_000]))
    assert draws.dtype == dtype
    assert_all_close([draws.T.cov()], [covariance.to_dense()], 0.03)


@torch.no_grad()
def test_a_large_prior_is_sampled_from_its_whole_root():
    covariance = SignatureKernel(RBFKernel(), channels=2, order=2)(pack(walks(TRAINING, 4, 2, scale=2)))
    root = covariance.root_decomposition().root.to_dense()
    assert_all_close([root @ root.T], [covariance.to_dense()], 1e-7)


class Squared(Kernel):
    """A user's own wrapper, which returns a plain tensor."""

    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, x1, x2, diag=False, **params):
        return self.kernel(x1, x2, diag=diag).to_dense().square()


class Multitask(ExactGP):
    def __init__(self, rows, targets, kernel, noise_rank):
        likelihood = MultitaskGaussianLikelihood(2, rank=noise_rank).double().initialize(noise=NOISE)
        if noise_rank == 0:
            likelihood.task_noises = torch.tensor([NOISE, 2 * NOISE])
        super().__init__(rows, targets, likelihood)
        self.kernel = kernel.double()

    def forward(self, rows):
        return MultitaskMultivariateNormal(rows.new_zeros(len(rows), 2), self.kernel(rows))


def appended(kernel):
    total = LinearKernel() + other()
    total.kernels.append(kernel)
    return total


def by_task(part, rows):
    return torch.kron(dense_gram(part.data_covar_module, rows), part.task_covar_module.covar_matrix.to_dense())


# Each is a wrapper, the rank of any tasks' noise, and the wrapped kernel's Gram from those of its members.
WRAPPERS = {
    "linear first": (lambda k: LinearKernel() + ScaleKernel(k), None, dense_gram),
    "appended later": (appended, None, dense_gram),
    "a user's": (Squared, None, lambda kernel, rows: dense_gram(kernel.kernel, rows).square()),
    "multitask": (lambda k: MultitaskKernel(k, 2), 0, by_task),
    "multitask, correlated noise": (lambda k: MultitaskKernel(LinearKernel() + k, 2), 1, by_task),
    "coregionalised": (
        lambda k: LCMKernel([RBFKernel(), k], 2),
        0,
        lambda kernel, rows: sum(by_task(part, rows) for part in kernel.covar_module_list),
    ),
}
FEW = 40  # training paths, far above the lowered limits


@pytest.fixture
def low_limits():
    with (
        settings.max_cholesky_size(5),
        settings.max_root_decomposition_size(5),
        settings.max_eager_kernel_size(5),
    ):
        yield


def wrapped_problem(name):
    """A model of `FEW` paths after a copy, a pickle and a state dict; all rows; its targets; their Gram; its noise."""
    wrap, noise_rank, closed_form = WRAPPERS[name]
    model, rows, targets = problem(wrap, FEW)
    noise = NOISE * torch.eye(FEW, dtype=torch.float64)
    if noise_rank is not None:
        model = Multitask(rows[:FEW], torch.stack([targets, targets.sin()], -1)[:FEW], model.kernel, noise_rank)
        of_tasks = model.likelihood.task_noise_covar if noise_rank else model.likelihood.task_noises.diag()
        noise = torch.kron(torch.eye(FEW), of_tasks + NOISE * torch.eye(2, dtype=torch.float64))
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    twin.load_state_dict(model.state_dict())
    return twin, rows, twin.train_targets.flatten(), closed_form(twin.kernel, rows), noise.detach()


@pytest.mark.parametrize("name", WRAPPERS)
def test_any_wrapper_has_the_exact_marginal_likelihood(name, low_limits):
    model, rows, targets, gram, noise = wrapped_problem(name)
    count = len(targets)
    found = ExactMarginalLogLikelihood(model.likelihood, model)(model(rows[:FEW]), model.train_targets) * count
    normal = torch.distributions.MultivariateNormal(torch.zeros_like(targets), gram[:count, :count] + noise)
    parameters = list(model.kernel.parameters())
    assert_all_close(
        *([each, *torch.autograd.grad(each, parameters)] for each in (found, normal.log_prob(targets))), 1e-6
    )


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
@torch.no_grad()
def test_any_wrapper_predicts_by_cholesky(name, fast, low_limits):
    model, rows, targets, gram, noise = wrapped_problem(name)
    count = len(targets)
    weights = torch.linalg.solve(gram[:count, :count] + noise, gram[:count, count:])
    expected = [weights.T @ targets, gram[count:, count:] - gram[count:, :count] @ weights]
    with settings.fast_pred_var(fast):
        posterior = model.eval()(rows[FEW:])
    assert_all_close([posterior.mean.flatten(), posterior.covariance_matrix], expected, 1e-6)


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
@torch.no_grad()
def test_any_wrappers_prior_is_sampled_from_its_whole_root(name, noisy, low_limits):
    model, rows, targets, gram, noise = wrapped_problem(name)
    count = len(targets)
    prior = model.likelihood(model(rows[:FEW])) if noisy else model(rows[:FEW])
    expected = gram[:count, :count] + noisy * noise
    root = prior.lazy_covariance_matrix.root_decomposition().root.to_dense()
    assert_all_close([root @ root.T], [expected], 1e-6)
    whitened = torch.linalg.solve(torch.linalg.cholesky(expected), prior.sample(torch.Size([500])).flatten(1).T)
    assert whitened.var(1).sub(1).abs().max() < 0.3


@pytest.mark.parametrize("scaled", [False, True])
@torch.no_grad()
def test_a_large_multitask_gp_matches_a_dense_solve(scaled):
    single, rows, targets = problem(lambda k: MultitaskKernel(LinearKernel() + k, 2))
    targets = torch.stack([targets, targets.sin()], -1)[:TRAINING]
    kernel = ScaleKernel(single.kernel).initialize(outputscale=2.0) if scaled else single.kernel
    model = Multitask(rows[:TRAINING], targets, kernel, noise_rank=0).eval()
    gram = (by_task(single.kernel, rows) * (kernel.outputscale if scaled else 1)).numpy()
    count = targets.numel()
    noise = np.tile((model.likelihood.noise + model.likelihood.task_noises).numpy(), TRAINING)
    weights = np.linalg.solve(gram[:count, :count] + np.diag(noise), gram[:count, count:])
    expected = [weights.T @ targets.flatten().numpy(), gram[count:, count:] - gram[count:, :count] @ weights]
    posterior = model(rows[TRAINING:])
    assert_all_close([posterior.mean.flatten(), posterior.covariance_matrix], list(map(torch.tensor, expected)), 1e-7)


@torch.no_grad()
def test_a_large_wrapped_prior_gives_the_samples_of_a_dense_factor():
    kernel = LinearKernel() + ScaleKernel(SignatureKernel(RBFKernel(), channels=2, order=2))
    rows = pack(walks(TRAINING, 4, 2, scale=2))
    prior = MultivariateNormal(rows.new_zeros(TRAINING), kernel.double()(rows))
    normals = torch.randn(3, TRAINING, dtype=torch.float64)
    factor = np.linalg.cholesky(dense_gram(kernel, rows).numpy())
    assert_all_close([prior.sample(base_samples=normals)], [normals @ torch.tensor(factor).T], 1e-6)


def test_a_gram_times_that_of_the_tasks_is_solved_by_cholesky(low_limits):
    model, rows, targets = problem(ScaleKernel, FEW)
    tasks = IndexKernel(2).double()(torch.arange(len(rows))[:, None] % 2)
    prior = MultivariateNormal(torch.zeros_like(targets), model.kernel(rows).mul(tasks))
    covariance = dense_gram(model.kernel, rows) * tasks.to_dense() + NOISE * torch.eye(len(rows))
    expected = multivariate_normal(cov=covariance.detach()).logpdf(targets)
    assert model.likelihood(prior).log_prob(targets).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("combine", [lambda k, o: k + o, lambda k, o: o + k, lambda k, o: o * k, lambda k, o: 2.0 * k])
@torch.no_grad()
def test_grams_that_a_models_forward_combines_are_solved_by_cholesky(combine, low_limits):
    model, rows, targets = problem(ScaleKernel, FEW)
    second = other().double()
    model.forward = lambda x: MultivariateNormal(x.new_zeros(len(x)), combine(model.kernel(x), second(x)))
    gram = combine(dense_gram(model.kernel, rows), dense_gram(second, rows))
    observed = gram[:FEW, :FEW] + NOISE * torch.eye(FEW)
    density = model.likelihood(model(rows[:FEW])).log_prob(targets[:FEW])
    assert density.item() == pytest.approx(multivariate_normal(cov=observed).logpdf(targets[:FEW]), rel=1e-6)
    weights = torch.linalg.solve(observed, gram[:FEW, FEW:])
    expected = [weights.T @ targets[:FEW], gram[FEW:, FEW:] - gram[FEW:, :FEW] @ weights]
    posterior = model.eval()(rows[FEW:])
    assert_all_close([posterior.mean, posterior.covariance_matrix], expected, 1e-6)


@torch.no_grad()
def test_botorch_still_finds_a_multitask_grams_factors():
    rows = pack(walks(12, 4, 2))
    kernel = SignatureKernel(RBFKernel(), channels=2, order=2)
    model = KroneckerMultiTaskGP(rows[:10], rows[:10, :2].sin(), data_covar_module=kernel, outcome_transform=None)
    gram = by_task(model.covar_module, rows)
    observed = model.likelihood(model(rows[:10])).covariance_matrix
    expected = gram[20:, :20] @ torch.linalg.solve(observed, model.train_targets.flatten())
    posterior = model.posterior(rows[10:])
    assert_all_close([posterior.mean.flatten()], [expected], 1e-6)
    assert posterior.rsample(torch.Size([3])).shape == (3, 2, 2)
