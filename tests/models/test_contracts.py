"""What BoTorch expects of a model, beside its own `SingleTaskGP` under the same prior."""

from copy import deepcopy

import botorch
import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qKnowledgeGradient, qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective.hypervolume_knowledge_gradient import qHypervolumeKnowledgeGradient
from botorch.acquisition.multi_step_lookahead import qMultiStepLookahead
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.cross_validation import loo_cv
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms import Log, Normalize, Standardize
from botorch.models.transforms.input import InputPerturbation
from botorch.optim import optimize_acqf
from gpytorch.kernels import PolynomialKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, SoftmaxLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import NormalPrior
from gpytorch.settings import prior_mode
from torch.testing import assert_close

from gpsig import pack
from gpsig.models import ExactPathGP, MulticlassLikelihood, VariationalPathGP
from tests.models.test_hosts import CANDIDATES, ROWS, TARGETS, Y, exact, sampler, variational
from tests.support.path_data import walks

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")

NEW = CANDIDATES.flatten(0, 1)
NOISE = torch.linspace(0.01, 0.2, 16, dtype=torch.float64)

TRANSFORMS = {
    "none": dict,
    "Normalize": lambda: {"input_transform": Normalize(8, bounds=torch.tensor([[-1.0] * 8, [2.0] * 8]).double())},
    "perturbed": lambda: {"input_transform": InputPerturbation(NEW[:2] / 10)},
    "Standardize": lambda: {"outcome_transform": Standardize(1)},
    "Log": lambda: {"outcome_transform": Log()},
}


def pair(transform="none", *, fixed=False):
    """Our model and BoTorch's, with the same prior, noise and transforms."""
    prior = exact(standardize=False)
    likelihood = FixedNoiseGaussianLikelihood(NOISE) if fixed else GaussianLikelihood().double().initialize(noise=0.1)
    parts = {"covar_module": prior.covar_module, "mean_module": prior.mean_module, "likelihood": likelihood}
    transforms = TRANSFORMS[transform]()
    theirs = SingleTaskGP(ROWS, Y.exp(), **deepcopy(parts), **{"outcome_transform": None} | transforms).eval()
    ours = ExactPathGP(ROWS, theirs.train_targets, channels=2, standardize=False, **parts).eval()
    for name, module in transforms.items():
        setattr(ours, name, deepcopy(module))
    return ours, theirs


def moments(posterior):
    return posterior.mean, posterior.variance


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform):
    results = []
    for model in pair(transform):
        posterior = model.posterior(CANDIDATES, observation_noise=True)
        fantasy = model.fantasize(CANDIDATES, sampler(2))
        found = [
            posterior,
            fantasy.posterior(NEW),
            fantasy.fantasize(NEW[:1].expand(2, 3, 1, 8), sampler(2)).posterior(NEW),
        ]
        if transform != "perturbed":
            told = model.condition_on_observations(NEW[:2], Y[:2].exp())
            found += [told.posterior(NEW), told.train().posterior(NEW)]
        found = [moments(each) for each in found]
        mll = ExactMarginalLogLikelihood(model.likelihood, model.train())
        results.append((found, mll(model(ROWS), model.train_targets)))
    assert_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("transform", ["Normalize", "Log"])
def test_predict_and_fit_apply_the_transforms(transform):
    ours, theirs = pair(transform)
    assert_close(ours.predict(NEW), [part[:, 0] for part in moments(theirs.posterior(NEW))])
    plain = deepcopy(pair()[0])
    plain.set_train_data(theirs.train_inputs[0], theirs.train_targets)
    fits = [dict(model.fit(steps=4, verbose=False).covar_module.named_parameters()) for model in (ours, plain)]
    assert_close(*fits)


def test_the_variational_model_refuses_an_input_transform():
    with pytest.raises(ValueError, match="Pass transform="):
        variational().input_transform = Normalize(8)


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("observation_noise", [False, True])
@pytest.mark.parametrize("transform", ["none", "Normalize", "Standardize"])
def test_loo_cv(transform, observation_noise, fixed):
    ours, theirs = pair(transform, fixed=fixed)
    assert_close(*(moments(loo_cv(model.eval(), observation_noise).posterior) for model in (ours, theirs)))


def test_loo_cv_is_in_the_targets_units():
    model = exact(100 * Y + 7)
    assert_close([part[:, 0] for part in moments(loo_cv(model).posterior)], model.leave_one_out())


def windows():
    series = torch.randn(30, dtype=torch.float64).cumsum(0)
    return ExactPathGP(series[:-1].unfold(0, 8, 1)[..., None], series[8:])


@pytest.mark.parametrize(
    ("make", "obstacle"),
    [
        (lambda: exact(groups=torch.arange(16) // 2), "groups"),
        (windows, "overlapping windows"),
        (lambda: exact().condition_on_observations(NEW[:2], Y[:2], noise=5.0), "their own noise"),
        (lambda: exact(TARGETS), "several outputs"),
    ],
)
def test_loo_cv_is_refused_where_it_would_be_wrong(make, obstacle):
    model = make().eval()
    with pytest.raises(ValueError, match=rf"{obstacle}.*Call model.leave_one_out\(\)"):
        loo_cv(model)
    with prior_mode():
        assert_close(model(model.train_inputs[0]).variance, model.forward(model.train_inputs[0].clone()).variance)


def test_loo_cv_takes_groups_of_one_and_observations_with_the_usual_noise():
    model = exact(groups=range(16)).condition_on_observations(NEW[:2], Y[:2])
    assert_close([part[:, 0] for part in moments(loo_cv(model).posterior)], model.leave_one_out())


@pytest.mark.parametrize("noise", [None, torch.tensor([[0.3], [0.02]]).double()])
def test_fantasies_with_fixed_noise(noise):
    fantasies = [model.fantasize(CANDIDATES, sampler(2), noise, propagate_grads=True) for model in pair(fixed=True)]
    assert_close(*(moments(fantasy.posterior(NEW)) for fantasy in fantasies), rtol=1e-5, atol=1e-6)


def look_ahead(model):
    return qMultiStepLookahead(model, [1, 1], samplers=[sampler(2), sampler(2)])


def test_looking_ahead():
    points = torch.cat([NEW, NEW[:1] / 2])[None]
    ours, theirs = pair()
    assert_close(look_ahead(ours)(points), look_ahead(theirs)(points), rtol=1e-5, atol=1e-6)
    # BoTorch's own model detaches part of this gradient.
    for model in ours, variational():
        assert torch.autograd.gradcheck(look_ahead(model), points.clone().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("build", [exact, variational])
def test_knowledge_gradients_of_several_outputs(build):
    model = build(TARGETS)
    weighted = ScalarizedPosteriorTransform(torch.tensor([1.0, -2.0]).double())
    one_objective = qKnowledgeGradient(model, 2, sampler(2), posterior_transform=weighted)
    assert torch.autograd.gradcheck(one_objective, NEW[None, :3].clone().requires_grad_(), fast_mode=True)
    each = ModelListGP(build(TARGETS[:, :1]), build(TARGETS[:, 1:]))
    two_objectives = qHypervolumeKnowledgeGradient(each, torch.full((2,), -3.0).double(), num_fantasies=2, num_pareto=2)
    assert torch.autograd.gradcheck(two_objectives, NEW[None, :5].clone().requires_grad_(), fast_mode=True)


def test_a_fantasy_observes_only_the_outputs_of_its_mask():
    model = exact(TARGETS)
    fantasy = model.fantasize(NEW[:1], sampler(2), evaluation_mask=torch.tensor([[True, False]]))
    before, after = model.posterior(NEW[:1]).variance[0], fantasy.posterior(NEW[:1]).variance[0, 0]
    assert after[0] < before[0] and after[1].item() == pytest.approx(before[1].item())


def test_propagate_grads_reaches_the_training_data():
    gradients = []
    for model in pair():
        rows, targets = ROWS.clone().requires_grad_(), Y[:, 0].clone().requires_grad_()
        model.set_train_data(rows, targets)
        with botorch.settings.propagate_grads(True):
            total = sum(part.sum() for part in moments(model.posterior(NEW)))
        gradients.append(torch.autograd.grad(total, (rows, targets)))
    assert_close(*gradients, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("fantasy", [False, True])
def test_propagate_grads_with_several_outputs_and_a_warm_cache(fantasy):
    model = exact(TARGETS).fit(steps=3, verbose=False)

    def predictions(rows):
        model.set_train_data(rows)
        model.predict(NEW)
        chosen = model.fantasize(NEW[:1], sampler(2), propagate_grads=True) if fantasy else model
        with botorch.settings.propagate_grads(True):
            return moments(chosen.posterior(NEW))

    assert torch.autograd.gradcheck(predictions, ROWS.clone().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("targets", [Y, TARGETS])
def test_the_gradient_in_rows_that_repeat_training_rows(targets, monkeypatch):
    def gradient():
        rows = torch.cat([ROWS[3:6].expand(3, -1, -1), CANDIDATES.clone().requires_grad_()], 1)
        posterior = exact(targets)(rows)
        total = posterior.mean.sin().sum() + (30 * posterior.covariance_matrix.triu()).cos().sum()
        return torch.autograd.grad(total, rows)

    read_back = gradient()
    monkeypatch.setattr("gpsig.gp.conditioning.MOST_SLOPES", 0)
    assert_close(read_back, gradient())


@pytest.mark.parametrize(
    "make",
    [
        lambda: exact(TARGETS).fit(steps=5, verbose=False),
        lambda: exact(TARGETS, likelihood=GaussianLikelihood()),
        lambda: variational(TARGETS).fit(epochs=3, verbose=False),
    ],
)
def test_subset_output(make):
    model = make()
    second = model.subset_output([1])
    expected = [part[..., 1:] for part in moments(model.posterior(NEW, observation_noise=True))]
    assert second.num_outputs == 1
    assert_close(moments(second.posterior(NEW, observation_noise=True)), expected)
    assert_close(model.subset_output([1, 0]).subset_output([0]).posterior(NEW).mean, expected[0])

    noisy = second.posterior(NEW, observation_noise=True).distribution.covariance_matrix
    told = second.condition_on_observations(NEW[:1], expected[0][:1] + 1)
    assert_close(told.posterior(NEW[1:]).mean[:, 0], expected[0][1:, 0] + noisy[1:, 0] / noisy[0, 0])
    assert qKnowledgeGradient(second, 2, sampler(2))(NEW[None, :3]).isfinite().all()
    assert qLogNoisyExpectedImprovement(second, ROWS, sampler())(CANDIDATES).isfinite().all()

    model.target_centre.add_(1)
    assert_close(second.posterior(NEW).mean, expected[0])
    with pytest.raises(ValueError, match="among the model's 2 outputs"):
        model.subset_output([2])


@pytest.mark.parametrize("kind", [ExactPathGP, VariationalPathGP])
def test_acquisitions_are_optimised_under_an_unfused_lift_that_is_solved_in_tiles(kind):
    paths, targets = walks(100, lengths=(30, 30))
    model = kind(paths, targets[:, :1], static_kernel=PolynomialKernel(2))
    model = model if kind is ExactPathGP else model.fit_posterior(verbose=False)
    acquisition, start = LogExpectedImprovement(model, best_f=0.0), pack(paths[:12])[:, None] / 2
    bounds = torch.tensor([[-5.0] * 60, [5.0] * 60], dtype=torch.float64)
    options = {"batch_initial_conditions": start, "options": {"maxiter": 1}, "retry_on_optimization_warning": False}
    _, value = optimize_acqf(acquisition, bounds, 1, num_restarts=12, **options)
    assert value > acquisition(start).max()


def test_a_softmax_likelihood_keeps_its_class_its_weights_and_its_prior():
    given = SoftmaxLikelihood(num_features=2, num_classes=3, mixing_weights_prior=NormalPrior(0.0, 1.0))
    used = VariationalPathGP(ROWS, torch.arange(16) % 3, channels=2, likelihood=given).likelihood
    assert type(given) is SoftmaxLikelihood and type(used) is MulticlassLikelihood
    assert used.mixing_weights is given.mixing_weights and used.state_dict().keys() == given.state_dict().keys()
    latents = torch.randn(5, 2, dtype=torch.float64)
    assert_close(used.forward(latents).probs, given.forward(latents).probs)
