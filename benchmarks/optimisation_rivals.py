"""Rivals to `gpsig.bo`, with the same limits and first trials: BoTorch's default GP, COBYQA and random search.

Each search is an `Optimizer` with another way of choosing, which keeps its trials in the same record.
"""

import numpy as np
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.acquisition.analytic import LogProbabilityOfFeasibility
from botorch.exceptions import ModelFittingError
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy.linalg import cholesky, lapack
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from gpsig.bo import Optimizer, PathSpace, problems
from gpsig.bo.acquisition import log_improvement
from gpsig.bo.belief import Forecast
from gpsig.bo.domain import Domain
from gpsig.bo.plans import as_plans
from gpsig.bo.search import Scores, best_row, restart_candidates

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
    path_width = rows.shape[-1] - len(settings)
    columns = [rows[..., :path_width]]
    for position, is_category in enumerate(settings.is_category):
        codes = rows[..., path_width + position, None]
        columns.append((codes == torch.arange(settings.high[position] + 1)).to(rows) if is_category else codes)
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


class RandomSearch(Optimizer):
    def ask(self, q):
        return self.space.sample(len(self.values) + q, seed=self.seed)[-q:]


class DefaultGP(RandomSearch):
    """The expected feasible improvement under a default GP of each outcome on the flat vector, with gpsig's search."""

    stock_fit = False

    def ask(self, q):
        if len(self.values) < FIRST_TRIALS:
            return super().ask(q)
        seed = int(np.random.SeedSequence([self.seed, len(self.values)]).generate_state(1)[0])
        trials = self._trials.finished
        goals = trials.goals
        settings = self.space.setting_codes
        domain = Domain(self.space.limits, settings)
        rows = domain.read(trials.paths, trials.codes)
        torch.manual_seed(seed)
        columns = zip(goals.names, trials.results.T, strict=True)
        models = {name: fit(one_hot(rows, settings), values, self.stock_fit) for name, values in columns}

        def moments(inputs):
            each = [models[name].posterior(inputs) for name in goals.objectives]
            return Forecast(*(torch.cat([getattr(own, name)[:, 0] for own in each], 1) for name in Forecast._fields))

        limits = dict(goals.constraints)
        factors = []
        if trials.feasible.any():
            floors = [limits.pop(name, (-np.inf,))[0] for name in goals.objectives]
            improvement = log_improvement(moments(one_hot(rows[trials.feasible], settings)[:, None]).mean, floors)
            factors.append(lambda inputs: improvement(moments(inputs)))
        factors += [LogProbabilityOfFeasibility(models[name], {0: limit}) for name, limit in limits.items()]

        def acquisition(candidates):
            values = sum(factor(one_hot(candidates, settings)[:, None]) for factor in factors)
            return Scores(values, torch.zeros_like(values))

        candidates = restart_candidates(domain, rows[trials.leaders(trials.results)], seed=seed)
        row = best_row(acquisition, domain, candidates, rows, seed=seed, iterations=ITERATIONS)
        return as_plans(*domain.write(row[None]), settings)


class NoisyDefaultGP(RandomSearch):
    """BoTorch's own loop for rounds under noise, in a space that has only bounds. It recommends as gpsig does."""

    def ask(self, q):
        if len(self.values) == 0:
            return super().ask(q)
        torch.manual_seed(self.seed * 1000 + len(self.values))
        rows, model = self.fitted()
        function = qLogNoisyExpectedImprovement(model, rows, sampler=SobolQMCNormalSampler(torch.Size([128])))
        bounds = torch.stack([torch.zeros_like(rows[0]), torch.ones_like(rows[0])])
        chosen, _ = optimize_acqf(
            function, bounds, q, 4, 128, {"maxiter": ITERATIONS}, sequential=True, retry_on_optimization_warning=False
        )
        return self.space.from_unit(chosen.view(q, self.space.steps, -1))

    def recommend(self):
        rows, model = self.fitted()
        return self.paths[model.posterior(rows).mean.argmax()]

    def fitted(self):
        rows = self.space.to_unit(self.paths).flatten(1)
        return rows, fit(rows, self.values, stock_fit=False)


def cobyqa(problem, evaluations, seed):
    """SciPy's method, from the best of the first trials, in a space that has only bounds."""
    space = problem.space
    record = RandomSearch(space, seed=seed)

    def loss(row):
        path = space.from_unit(torch.tensor(row).view(space.steps, -1))
        record.tell(path, value := problem(path), repeats=True)
        return -value

    for row in space.to_unit(record.ask(FIRST_TRIALS)).flatten(1).numpy():
        loss(row)
    start = space.to_unit(record.best_path).flatten().numpy()
    options = {"maxfev": evaluations - FIRST_TRIALS, "initial_tr_radius": 0.2}
    minimize(loss, start, method="COBYQA", bounds=[(0, 1)] * len(start), options=options)
    return record


def on_knots(problem):
    """The problem on five knots joined by straight lines. Its first trials are the same curves, read at the knots."""
    space = problem.space
    positions = np.linspace(0, KNOTS - 1, space.steps)
    joining = np.column_stack([np.interp(positions, range(KNOTS), knot) for knot in np.eye(KNOTS)])

    def joined(path, **settings):
        # The end knots weigh less in the joined path than the others. It is to spend what the knots do.
        spread_out = joining @ path
        if space.shared_total:
            spread_out *= path.mean() / (spread_out.mean() or 1)
        return problem(space.from_unit(space.to_unit(spread_out)), **settings)

    coarse_space = PathSpace(**space.arguments() | {"steps": KNOTS})
    return problems.Problem(coarse_space, joined, None, problem.objectives, problem.constraints)
