"""Minimising and targets, log scales, few changes of set point, a pool of recipes, and many objectives."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpsig.bo import Optimizer, PathSpace, maximize

SPACE = PathSpace([(0, 1)], 4)


def cost(paths):
    return ((paths - 0.3) ** 2).sum((-2, -1))


def test_minimising_is_maximising_the_negative(tmp_path):
    paths = SPACE.sample(10)
    low = Optimizer(SPACE, objectives={"cost": "min"}, constraints={"cost": (None, 1)})
    high = Optimizer(SPACE, objectives="gain", constraints={"gain": (-1, None)})
    low.tell(paths, cost(paths))
    high.tell(paths, -cost(paths))
    low.save(tmp_path / "run.pt")
    low = Optimizer.load(tmp_path / "run.pt")
    assert low.objectives == {"cost": "min"} and low.best_value == cost(paths).min()
    assert_array_equal(low.recommend(), high.recommend())
    assert_allclose(low.ask(), high.ask(), atol=1e-3)


def test_a_target_is_hit():
    result = maximize(lambda path: {"pH": 4 + 2 * path.sum()}, SPACE, 14, objectives={"pH": 7.0}, verbose=False)
    assert abs(result.best_value - 7) < 0.02 < abs(result.values[:10] - 7).min()


def test_the_pareto_set_follows_each_aim():
    optimizer = Optimizer(SPACE, objectives={"a": "min", "b": 7})
    optimizer.tell(SPACE.sample(4), {"a": [3, 1, 2, 4], "b": [7.1, 9, 4, 6.95]})
    assert [trial.outcomes["a"] for trial in optimizer.pareto] == [1, 3, 4]
    with pytest.raises(ValueError, match="'max' or 'min'"):
        Optimizer(SPACE, objectives={"a": "minimise"})


def test_a_setting_on_a_log_scale():
    space = PathSpace([(0, 1)], 4, settings={"k": (1e-6, 1.0, "log")})
    decades = np.log10([plan.settings["k"] for plan in space.sample(64)])
    assert_allclose(np.histogram(decades, 4, (-6, 0))[0], 16)
    result = maximize(lambda path, k: -cost(path) - (np.log10(k) + 4) ** 2, space, 15, verbose=False)
    assert 3e-5 < result.best_settings["k"] < 3e-4
    plan = result.recommend()
    assert_allclose(result.model.posterior(result.model.pack(plan)).mean[0], result.predict(plan).median, atol=0.1)
    with pytest.raises(ValueError, match="above 0"):
        PathSpace([(0, 1)], settings={"k": (0, 1, "log")})


def count_changes(path):
    return np.count_nonzero(np.diff(path, axis=0), axis=0)


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"total": [5, None], "min_total": [5, None], "start": [0, None], "end": [None, 1]},
        {"rate": [0.3, None], "start": [0, None], "end": [0.8, None], "monotone": [None, "up"]},
        {"resolution": 0.25, "shared_total": {(0, 1): 7}},
    ],
)
@pytest.mark.parametrize("steps", [12, 200])
def test_every_plan_has_few_changes_and_keeps_the_other_limits(limits, steps):
    space = PathSpace(
        [(0, 1)] * 2,
        steps,
        duration=steps if "rate" in limits else 12,
        changes=[3, None if steps == 12 else 1],
        **limits,
    )
    optimizer = Optimizer(space, first_trials=4)
    first = optimizer.ask(4)
    optimizer.tell(first, -cost(first))
    plans = [*first, optimizer.ask()]
    plans.append(optimizer.ask(prefix=plans[-1][: steps // 2]))
    assert all(space.contains(plan) and count_changes(plan)[0] <= 3 for plan in plans)
    assert len(np.unique(plans[:5], axis=0)) == 5


def test_one_change_is_put_where_it_belongs():
    wanted = np.repeat([0.9, 0.2], [3, 7])[:, None]
    result = maximize(lambda path: -((path - wanted) ** 2).sum(), PathSpace([(0, 1)], 10, changes=1), 22, verbose=False)
    assert np.flatnonzero(np.diff(result.best_path[:, 0])).tolist() == [2] and result.best_value > -0.1


def test_a_space_with_few_changes_is_empty_just_when_no_path_fits():
    paths = np.array(list(itertools.product(range(4), repeat=4)), float)
    for changes, rate, total in itertools.product([0, 1, 2], [1, 3], [3, 4, 7]):
        fits = (count_changes(paths.T) <= changes) & (abs(np.diff(paths)) <= rate).all(1) & (paths.sum(1) == total)
        limits = {"changes": changes, "rate": rate, "total": total, "min_total": total, "start": 0, "resolution": 1}
        if (fits & (paths[:, 0] == 0)).any():
            assert PathSpace([(0, 3)], 4, **limits).sample(1)[0, :, 0].tolist() in paths[fits].tolist()
        else:
            with pytest.raises(ValueError, match="empty"):
                PathSpace([(0, 3)], 4, **limits)


def test_a_pool_of_recipes():
    recipes = np.random.default_rng(0).random((40, 4, 1))
    optimizer = Optimizer(SPACE, first_trials=8)
    for count in (8, 4, 4):
        plans = optimizer.ask(count, among=recipes)
        optimizer.tell(plans, -cost(plans))
    assert len(np.unique(optimizer.paths, axis=0)) == 16 and np.isin(optimizer.paths, recipes).all()
    assert optimizer.best_value == -cost(recipes).min()
    assert len(np.unique(optimizer.ask(2, among=optimizer.paths[:3]), axis=0)) == 2  # which are then run again
    with pytest.raises(ValueError, match="Plan 1 of among= lies outside"):
        optimizer.ask(among=[[0, 0, 0, 0], [2, 0, 0, 0]])


def test_a_recommendation_for_given_settings():
    space = PathSpace([(0, 1)], 2, settings={"level": (0, 1)})
    optimizer = Optimizer(space)
    plans = space.sample(40)
    optimizer.tell(plans, [settings["level"] - ((path - settings["level"]) ** 2).sum() for path, settings in plans])
    plan = optimizer.recommend(settings={"level": 0.3})
    assert plan.settings == {"level": 0.3} and len(optimizer.pending) == 0
    assert_allclose(plan.path, 0.3, atol=0.1)


def test_six_objectives_move_their_front():
    optimizer = Optimizer(SPACE, objectives=list("abcdef"))
    paths = SPACE.sample(12)
    optimizer.tell(paths, {name: own * paths[:, own % 4, 0] / 10 - cost(paths) for own, name in enumerate("abcdef")})
    assert cost(optimizer.ask()) < np.median(cost(paths)) / 2


@pytest.mark.parametrize("limits", [{"total": [1, None]}, {"shared_total": {(0, 1): 1}}])
def test_first_trials_fill_the_inside_of_a_tight_budget(limits):
    paths = PathSpace([(0, 1)] * 2, 12, **limits).sample(64)
    spent = paths[..., 0].sum(1) if "total" in limits else paths.sum((1, 2))
    assert 0.1 < np.mean(spent < 0.5) < 0.5 and 0.1 < np.mean(spent > 0.999) < 0.5
