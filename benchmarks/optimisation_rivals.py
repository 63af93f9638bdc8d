"""BoTorch's default GP as a rival to `gpsig.bo`, with the same limits, first trials, candidates and search."""

import numpy as np
import torch
from botorch.acquisition.analytic import LogProbabilityOfFeasibility
from botorch.exceptions import ModelFittingError
from botorch.fit import fit_gpytorch_mll
from botorch.models import ModelList, SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy.linalg import cholesky, lapack
from scipy.spatial.distance import cdist

from gpsig.bo import PathSpace, problems
from gpsig.bo.acquisition import log_improvement
from gpsig.bo.domain import Domain
from gpsig.bo.goals import Goals
from gpsig.bo.plans import as_plans
from gpsig.bo.search import best_row, restart_candidates
from gpsig.bo.telling import with_results
from gpsig.bo.trials import Trials

FIRST_TRIALS = 10
KNOTS = 5
ITERATIONS = 40
ROOT_TAU = np.sqrt(2 * np.pi)


def quick_loss(model):
    """The default GP's own loss and gradient, written out. It gives the stock fit in a fraction of the time."""
    rows = model.train_inputs[0].numpy()
    targets = model.train_targets.numpy()
    noise_prior = model.likelihood.noise_covar.noise_prior
    scale_prior = model.covar_module.lengthscale_prior
    centre = np.array([noise_prior.loc.item()] + [scale_prior.loc.item()] * rows.shape[1])
    spread = np.array([noise_prior.scale.item()] + [scale_prior.scale.item()] * rows.shape[1])
    parameters = list(model.parameters())  # noise, mean, lengthscales

    def closure():
        noise, mean, scales = (parameter.detach().numpy().ravel() for parameter in parameters)
        points = rows / scales
        gram = np.exp(-0.5 * cdist(points, points, "sqeuclidean"))
        factor = cholesky(gram + noise * np.eye(len(rows)), lower=True)
        root = lapack.dtrtri(factor, lower=True)[0]
        inverse = root.T @ root
        weights = inverse @ (targets - mean)
        positive = np.concatenate([noise, scales])
        score = (np.log(positive) - centre) / spread
        loss = weights @ (targets - mean) / 2 + np.log(factor.diagonal() * ROOT_TAU).sum()
        loss += (score**2 / 2 + np.log(positive * spread * ROOT_TAU)).sum()
        slope = (inverse - np.outer(weights, weights)) / 2
        pull = slope * gram
        d_scales = 2 * (pull.sum(1) @ points**2 - (points * (pull @ points)).sum(0)) / scales
        d_positive = np.concatenate([[slope.trace()], d_scales]) + (score / spread + 1) / positive
        gradients = d_positive[:1], -weights.sum(keepdims=True), d_positive[1:]
        return torch.tensor(loss / len(rows)), [torch.from_numpy(part / len(rows)) for part in gradients]

    return closure


def one_hot(rows, settings):
    """Rows with a column for each category, in place of its position."""
    columns = [rows[..., : rows.shape[-1] - len(settings)]]
    for position, setting in enumerate(settings, start=columns[0].shape[-1]):
        codes = rows[..., position, None]
        columns.append((codes == torch.arange(setting.levels)).to(rows) if setting.is_category else codes)
    return torch.cat(columns, -1)


def fit(inputs, values, stock_fit):
    """The default GP of one outcome. A failure counts as the worst result."""
    model = SingleTaskGP(inputs, torch.tensor(np.nan_to_num(values, nan=np.nanmin(values)))[:, None])
    try:
        mll = ExactMarginalLogLikelihood(model.likelihood, model)
        fit_gpytorch_mll(mll, closure=None if stock_fit else quick_loss(model))
    except ModelFittingError:
        model.eval()
    return model.requires_grad_(False)


def default_gp_ask(trials, seed, *, stock_fit=False):
    """The next plan, by the expected feasible improvement under a default GP of each outcome on the flat vector."""
    goals = trials.goals
    settings = trials.space.setting_codes
    domain = Domain(trials.space.limits, settings)
    rows = domain.read(trials.paths, trials.codes)
    inputs = one_hot(rows, settings)
    torch.manual_seed(seed)
    models = {name: fit(inputs, values, stock_fit) for name, values in zip(goals.names, trials.results.T, strict=True)}

    limits = dict(goals.constraints)
    factors = []
    if trials.feasible.any():
        objectives = [models[name] for name in goals.objectives]
        means = torch.cat([model.posterior(inputs[trials.feasible]).mean for model in objectives], 1)
        floors = [limits.pop(name, (None, None))[0] for name in goals.objectives]
        factors.append(log_improvement(ModelList(*objectives), means, floors))
    factors += [LogProbabilityOfFeasibility(models[name], {0: limit}) for name, limit in limits.items()]

    def acquisition(candidates):
        return sum(factor(one_hot(candidates, settings)) for factor in factors)

    candidates = restart_candidates(domain, rows[trials.leaders()], seed=seed)
    row = best_row(acquisition, domain, candidates, rows, seed=seed, iterations=ITERATIONS)
    return as_plans(*domain.write(row[None]), settings)[0]


def with_trial(trials, problem, plan):
    path, settings = plan if problem.space.settings else (plan, {})
    return with_results(trials, plan, problem(path, **settings), None, repeats=True)[0]


def sobol(problem, evaluations, seed):
    trials = Trials.empty(problem.space, Goals(problem.objectives, problem.constraints))
    for plan in problem.space.sample(evaluations, seed=seed):
        trials = with_trial(trials, problem, plan)
    return trials


def flat(problem, evaluations, seed):
    trials = sobol(problem, FIRST_TRIALS, seed)
    while len(trials) < evaluations:
        step_seed = int(np.random.SeedSequence([seed, len(trials)]).generate_state(1)[0])
        trials = with_trial(trials, problem, default_gp_ask(trials, step_seed))
    return trials


def knots(problem, evaluations, seed):
    """The same on five knots joined by straight lines. The first trials are the same curves, read at the knots."""
    space = problem.space
    positions = np.linspace(0, KNOTS - 1, space.steps)
    joining = np.column_stack([np.interp(positions, range(KNOTS), knot) for knot in np.eye(KNOTS)])
    coarse_space = PathSpace(**space.arguments() | {"steps": KNOTS})

    def joined(path, **settings):
        # The end knots weigh less in the joined path than the others. It is to spend what the knots do.
        spread_out = joining @ path
        if space.shared_total:
            spread_out *= path.mean() / (spread_out.mean() or 1)
        return problem(space.from_unit(space.to_unit(spread_out)), **settings)

    return flat(
        problems.Problem(coarse_space, joined, None, problem.objectives, problem.constraints), evaluations, seed
    )
