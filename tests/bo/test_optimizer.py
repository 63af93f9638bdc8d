import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.stats import multivariate_normal

from gpsig import NumericalError
from gpsig.bo import Optimizer, PathSpace, maximize, problems, strategy
from gpsig.bo.surrogate import Surrogate
from gpsig.bo.warp import shortfalls

SPACE = PathSpace([(0, 1)], 8)
TARGET = np.linspace(0.8, 0.3, 8)[:, None]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def bowl(path):
    return -np.mean((path - TARGET) ** 2)


def started(space=SPACE, f=bowl, count=10, **options):
    optimizer = Optimizer(space, **options)
    paths = space.sample(count)
    optimizer.tell(paths, [f(path) for path in paths])
    return optimizer


def advance(optimizer, f, count):
    for _ in range(count):
        path = optimizer.ask()
        optimizer.tell(path, f(path))
    return optimizer


def median_run_passes(runs, f, goal, evaluations):
    """Whether the median of three runs' best values passes the goal. No trial is run that could not change that."""
    passed = 0
    for run in runs:
        while run.best_value <= goal and len(run.values) < evaluations:
            advance(run, f, 1)
        assert run.best_value == f(run.best_path) == np.nanmax(run.values)
        passed += run.best_value > goal
        if passed == 2:
            return True
    return False


@pytest.mark.parametrize("device", DEVICES)
def test_it_closes_in_on_the_optimum(device):
    problem = problems.catalyst_mixing(10)
    runs = [maximize(problem, problem.space, 11, seed, device=device, verbose=False) for seed in range(3)]
    assert all(len(run.values) == 11 and run.best_value == problem(run.best_path) == run.values.max() for run in runs)
    optimum, random_search = problem.solve(starts=1)[1], max(map(problem, problem.space.sample(200)))
    assert median_run_passes(runs, problem, goal=optimum - (optimum - random_search) / 5, evaluations=24)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps", [6, 150])
def test_batches_keep_every_limit(steps, device):
    limits = {"total": [1.5, None], "min_total": [1.5, None], "rate": [None, 20], "start": [0, None]}
    space = PathSpace([(0, 2), (300, 350)], steps, duration=2, end=[None, 310], **limits)
    optimizer = started(space, lambda path: path[: steps // 2].sum(0) @ [25, 1], device=device)
    paths = optimizer.ask(2 if steps == 6 else 1)
    assert (paths >= [0, 300]).all() and (paths <= [2, 350]).all()
    assert (paths[:, 0, 0] == 0).all() and (paths[:, -1, 1] == 310).all()
    assert (np.abs(np.diff(paths[..., 1])) <= 20 * 2 / steps).all()
    assert_allclose(paths[..., 0].mean(1) * 2, 1.5, rtol=1e-12)
    assert paths[0, : steps // 2].sum(0) @ [25, 1] > optimizer.best_value


@pytest.mark.filterwarnings("error")
def test_pending_trials_are_avoided_and_closed_in_any_order():
    optimizer = started()
    paths = np.concatenate([optimizer.ask(2), optimizer.ask(1)])
    assert torch.pdist(torch.tensor(paths).flatten(1)).min() > 0.05
    optimizer.tell(paths[2].round(1), -0.1)
    assert_array_equal(optimizer.pending, paths[:2])
    optimizer.cancel(paths[0])
    optimizer.tell(paths[1], None)
    assert repr(optimizer) == "Optimizer(12 trials, 1 failed, 0 pending)"
    with pytest.raises(ValueError, match="not pending"):
        optimizer.cancel(paths[0])


def test_first_trials_never_repeat():
    optimizer = Optimizer(SPACE)
    first = optimizer.ask(12)
    assert_array_equal(first, SPACE.sample(12))
    optimizer.cancel(first[3])
    optimizer.tell(first[4:], [1.0] * 7 + [np.nan])
    assert len(np.unique(np.concatenate([first, optimizer.ask(3)]), axis=0)) == 15


@pytest.mark.parametrize(("scale", "shift"), [(2.0**-600, 0), (2.0**600, 0), (1, 1000)])
def test_the_objectives_unit_does_not_matter(scale, shift):
    assert_allclose(started(f=lambda path: scale * bowl(path) + shift).ask(), started().ask(), atol=1e-3)


def test_the_size_of_a_penalty_does_not_matter():
    values = torch.tensor([5.0, 4.9, 4.5, 4, 3, 2, 1, 0], dtype=torch.float64)
    assert_allclose(shortfalls(values), (5 - values) / values.std())
    mild, harsh = (shortfalls(values.where(values > 2, penalty)) for penalty in (-1e3, -1e300))
    assert_allclose(mild, harsh)
    assert_allclose(mild / mild[3], [0, 0.1, 0.5, 1, 2, 20, 20, 20])


def test_the_surrogates_likelihood_is_the_density_of_the_shortfalls():
    surrogate = Surrogate(SPACE.limits.region, is_category=np.array([], dtype=bool))
    rows = torch.rand(6, 8, dtype=torch.float64)
    given = torch.tensor([0, 0.1, 0.4, 0.5, 1.2, 3], dtype=torch.float64)
    rounds = torch.tensor([0.0, 0, 0, 1, 1, 2], dtype=torch.float64)
    own = (2 * torch.eye(6).double() + (rounds[:, None] == rounds)) / 3  # a third of the noise starts as the rounds'
    covariance = (surrogate.kernel(rows).to_dense() + (surrogate.log_noise.exp() + 1e-8) * own).numpy()
    logarithms = np.log1p(given.numpy() / 3)  # the knee starts at 3
    spread = logarithms.std(ddof=1)
    best = minimize_scalar(lambda mean: -multivariate_normal([mean] * 6, covariance).logpdf(-logarithms / spread))
    log_slopes = -logarithms - np.log(3 * spread)
    expected = -best.fun + log_slopes.sum() + 3 * np.log(2 * np.pi)
    assert surrogate.log_likelihood(rows, given, rounds).item() == pytest.approx(expected, rel=1e-8)


def test_it_finds_an_optimum_on_the_edge_of_failure():
    def cliff(path):
        return path.mean() if path[:4].mean() < 0.6 else np.nan

    runs = [maximize(cliff, SPACE, 10, seed, verbose=False) for seed in (100, 101, 102)]
    assert np.median([run.best_value for run in runs]) < 0.65
    assert median_run_passes(runs, cliff, goal=0.77, evaluations=22)
    assert max(run.best_value for run in runs) < 0.8


def test_recommend_is_not_fooled_by_a_lucky_result():
    optimizer, rng = Optimizer(SPACE), np.random.default_rng(0)
    good, poor = np.full(8, 0.8), np.full(8, 0.2)
    optimizer.tell([good] * 10 + [poor] * 10, np.r_[1 + 0.3 * rng.normal(size=10), 2, 0.3 * rng.normal(size=9)])
    assert_array_equal(optimizer.best_path[:, 0], poor)
    assert_array_equal(optimizer.recommend()[:, 0], good)


def test_earlier_data_outside_the_space_is_never_the_best():
    optimizer = started()
    best = optimizer.best_value
    with pytest.warns(UserWarning, match="outside"):
        optimizer.tell(np.full(8, 1.2), 0.0)
    with torch.no_grad():
        assert (
            optimizer.best_value == best and SPACE.contains(optimizer.ask()) and SPACE.contains(optimizer.recommend())
        )


def test_a_failed_fit_does_not_end_the_run(monkeypatch):
    def fail(*_):
        raise NumericalError("no good")

    monkeypatch.setattr(Surrogate, "fit", fail)
    with pytest.warns(UserWarning, match="no good"):
        result = maximize(bowl, SPACE, 13, verbose=False)
    assert len(np.unique(result.paths, axis=0)) == 13


def test_a_loaded_optimizer_goes_on_exactly_and_global_seeds_are_untouched(tmp_path):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    optimizer = advance(started(count=11, seed=3), bowl, 1)
    optimizer.tell(np.zeros(8), None)
    optimizer.ask()
    optimizer.save(tmp_path / "run.pt")
    assert_array_equal(Optimizer.load(tmp_path / "run.pt").ask(), optimizer.ask())
    np.testing.assert_equal(before[1:], (np.random.get_state()[1], random.getstate()))
    assert torch.equal(before[0], torch.get_rng_state())


@pytest.mark.parametrize("stop", [ZeroDivisionError, KeyboardInterrupt])
def test_trials_survive_an_exception_and_the_run_resumes(stop, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    calls = []

    def fragile(path):
        calls.append(value := bowl(path))
        path[:] = 0  # the objective's own copy
        if len(calls) == 5:
            raise stop
        return value

    with pytest.raises(stop) as caught:
        maximize(fragile, SPACE, 11, verbose=False)
    (file,) = tmp_path.glob("*/trials.pt")
    assert len(caught.value.optimizer.values) == 4 and str(file) in caught.value.__notes__[0]
    resumed = maximize(fragile, SPACE, 11, checkpoint=file, verbose=False)
    assert len(calls) == 12
    assert_array_equal(resumed.paths, maximize(bowl, SPACE, 11, verbose=False).paths)
    with pytest.raises(ValueError, match="holds a run with seed=0, but this one has seed=1"):
        maximize(fragile, SPACE, 11, seed=1, checkpoint=file)


def test_a_rounded_trial_that_breaks_the_budget_is_never_the_best():
    space = PathSpace([(0, 2)], steps=8, total=5, min_total=5)
    optimizer = Optimizer(space)
    first, second = optimizer.ask(2)
    optimizer.tell(first.astype(np.float32), 0.0)
    with pytest.warns(UserWarning, match="lies outside.* total=5, but the path uses 5.72"):
        optimizer.tell(second + 0.09, 1.0, trial=1)
    assert (optimizer.best_value, len(optimizer.pending)) == (0, 0)


def test_a_cards_many_candidates_are_scored_apart_from_the_climb(monkeypatch):
    """The CPU stands for the card here."""
    scored, best_candidates = [], strategy.best_candidates

    def counting(acquisition, domain, candidates, *others):
        scored.append(len(candidates))
        return best_candidates(acquisition, domain, candidates, *others)

    monkeypatch.setattr(strategy, "best_candidates", counting)
    optimizer = started(SPACE, lambda path: path.sum())
    optimizer.tell(optimizer.ask(), np.nan)
    optimizer._strategy._candidate_multiple = strategy.CARD_CANDIDATES
    optimizer.tell(optimizer.ask(2), [1.0, 2.0])
    assert scored == [4096, 4096]


def test_a_missing_device_is_named():
    with pytest.raises(ValueError, match="Use 'cpu' or a CUDA GPU"):
        Optimizer(SPACE, device="cuda:99")


def test_no_trial_is_run_again_once_the_best_corner_is_found():
    gains = np.array([1, -2, 3, -1])
    optimizer = started(PathSpace([(0, 1)], 4), lambda path: path[:, 0] @ gains)
    optimizer.tell([1, 0, 1, 0], 4)
    advance(optimizer, lambda path: path[:, 0] @ gains, 3)
    assert torch.pdist(torch.tensor(optimizer.paths).flatten(1), p=np.inf).min() >= 1e-3


def test_a_small_space_is_gone_through_before_it_repeats():
    optimizer = Optimizer(PathSpace([(0, 1)], 2, resolution=1))
    assert len(np.unique(optimizer.ask(3), axis=0)) == 3 and len(optimizer.ask(3)) == 3


def test_torchs_default_device_does_not_matter(tmp_path):
    expected = started().ask()
    with torch.device("meta"):
        optimizer = started(PathSpace([(0, 1)], 8))
        optimizer.save(tmp_path / "run.pt")
        assert_array_equal(Optimizer.load(tmp_path / "run.pt").ask(), expected)
        assert SPACE.contains(optimizer.recommend()) and optimizer.pareto and optimizer.predict(expected).median < 1
