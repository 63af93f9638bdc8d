"""Named outcomes with limits, several objectives, settings, half-run batches, and what the model can be asked."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.acquisition.objective import LinearMCObjective
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

from gpsig.bo import Optimizer, PathSpace, Plan, acquisition, maximize, problems
from gpsig.bo.belief import Forecast
from gpsig.bo.warp import Warp, knots

SPACE = PathSpace([(0, 1)], 4, settings={"strain": ["A", "B", "C"], "dose": (0, 2)})
PLAIN = PathSpace([(0, 1)], 4)
GOALS = {"objectives": "titre", "constraints": {"impurity": (None, 1)}}
GAINS = np.array([1, 2, 3, 4])
PATHS = np.linspace(0, 1, 12).reshape(3, 4, 1)
SETTINGS = pd.DataFrame({"strain": ["B", "A", "C"], "dose": [0.5, 1, 2]})
OUTCOMES = pd.DataFrame({"titre": [1, 2, 3], "impurity": [0.5, np.nan, 1.5]})


def culture(path, strain, dose):
    """By Cauchy–Schwarz the most titre is |GAINS| + 2, at the path GAINS / |GAINS|, with strain B and a dose of 1."""
    titre = path[:, 0] @ GAINS + {"A": 0, "B": 2, "C": -1}[strain] - (dose - 1) ** 2
    return {"titre": titre, "impurity": np.sum(path**2)}


def told(count=16, **goals):
    optimizer = Optimizer(SPACE, **GOALS | goals)
    plans = SPACE.sample(count)
    optimizer.tell(plans, [culture(path, **settings) for path, settings in plans])
    return optimizer


@pytest.fixture(scope="module")
def learned():
    return told(40)


def test_it_closes_in_on_the_optimum_at_a_limit():
    optimizer = told()
    first_regret = np.linalg.norm(GAINS) + 2 - optimizer.best_value
    for _ in range(8):
        plan = optimizer.ask()
        optimizer.tell(plan, culture(plan.path, **plan.settings))
    best = culture(optimizer.best_path, **optimizer.best_settings)
    assert best["titre"] == optimizer.best_value < optimizer.values.max() and best["impurity"] <= 1
    assert optimizer.best_settings["strain"] == "B"
    assert 0 < np.linalg.norm(GAINS) + 2 - optimizer.best_value < first_regret / 4
    assert culture(*optimizer.recommend()[:1], **optimizer.recommend().settings)["impurity"] <= 1


def test_with_no_feasible_trial_it_looks_for_one_and_says_so():
    def f(path):
        return {"titre": path.sum(), "impurity": path.sum()}

    optimizer = Optimizer(PLAIN, objectives="titre", constraints={"impurity": (None, 0.2)})
    paths = 0.3 + 0.7 * PLAIN.sample(10)
    optimizer.tell(paths, [f(path) for path in paths])
    with pytest.raises(ValueError, match=f"nearest 'impurity' to .* is {paths.sum((1, 2)).min():.6g}"):
        _ = optimizer.best_path
    assert optimizer.pareto == [] and repr(optimizer) == "Optimizer(10 trials, 0 feasible, 0 failed, 0 pending)"
    for _ in range(3):
        if not optimizer.feasible.any():
            with pytest.warns(UserWarning, match="looks for a feasible") as caught:
                path = optimizer.ask()
            optimizer.tell(path, f(path))
    assert optimizer.best_value <= 0.2 and caught[0].filename == __file__


def test_a_run_that_never_measures_a_limited_outcome_says_so():
    with pytest.warns(UserWarning, match="None of the 2 trials"):
        result = maximize(lambda path: {"titre": path.sum()}, PLAIN, 2, **GOALS, verbose=False)
    with pytest.raises(ValueError, match="'impurity' has never been measured"):
        _ = result.best_value


def test_the_pareto_set_is_every_feasible_trial_that_no_other_beats():
    results = np.random.default_rng(0).normal(size=(60, 4))
    results[::7, 1] = np.nan
    optimizer = Optimizer(PLAIN, objectives=["a", "b", "c"], constraints={"d": (-1, 1)})
    optimizer.tell(PLAIN.sample(60), dict(zip("abcd", results.T, strict=True)))
    feasible = [row[:3] for row in results if abs(row[3]) <= 1 and not np.isnan(row[1])]
    expected = [row.tolist() for row in feasible if not any((other > row).all() for other in feasible)]
    assert [list(trial.outcomes.values())[:3] for trial in optimizer.pareto] == sorted(expected, reverse=True)
    assert_array_equal(optimizer.values, results[:, :3])
    with pytest.raises(ValueError, match="Choose from `pareto`"):
        _ = optimizer.best_value


def test_two_objectives_spread_along_their_front():
    """The front is a² + b² = 1, which has a quarter of the circle under it."""

    def f(path):
        a, b = path[:, 0]
        return {"a": a, "b": b, "radius": np.hypot(a, b)}

    goals = {"objectives": ["a", "b"], "constraints": {"radius": (None, 1), "a": (0, None), "b": (0, None)}}
    optimizer = maximize(f, PathSpace([(0, 1)], 2), 16, **goals, verbose=False)
    batch = optimizer.ask(2)
    assert np.linalg.norm(batch[0] - batch[1]) > 0.05
    a, b = np.array([trial.path[:, 0] for trial in optimizer.pareto]).T
    assert 0.85 < a @ np.diff(b, prepend=0) / (np.pi / 4) < 1


@pytest.mark.parametrize(("objectives", "error"), [(2, 0.01), (4, 0.25)])
def test_the_hypervolume_factor_is_the_mean_gain_in_volume(objectives, error):
    """With many objectives each proposal looks along one ray, so only the rays together rank two plans as it does."""
    rng = np.random.default_rng(0)
    means = np.array([[0.3], [0.8]]) + rng.normal(0, 0.1, objectives)
    sides = (rng.normal(means, 0.5, (400_000, *means.shape)) + 2).clip(0)
    gains = (sides.prod(-1) - np.minimum(sides, 2).prod(-1)).mean(0)
    moments = Forecast(torch.tensor(means), torch.full(means.shape, 0.25, dtype=torch.float64))
    corner = torch.zeros(1, objectives, dtype=torch.float64)
    seeds = range(1 if objectives == 2 else 200)
    factors = np.mean(
        [acquisition.log_improvement(corner, [-2] * objectives, seed)(moments).exp() for seed in seeds], 0
    )
    assert factors[1] / factors[0] == pytest.approx(gains[1] / gains[0], rel=error)
    assert objectives > 2 or factors == pytest.approx(gains, rel=error)


def test_the_hypervolume_factor_has_a_gradient_however_hopeless_a_plan_is():
    means = torch.linspace(0.6, 0.7, 2000, dtype=torch.float64)[:, None].repeat(1, 2).requires_grad_()
    factor = acquisition.log_improvement(torch.ones(1, 2, dtype=torch.float64), [0, 0])
    assert torch.autograd.grad(factor(Forecast(means, torch.full_like(means, 1e-4))).sum(), means)[0].isfinite().all()


def test_a_missing_outcome_leaves_the_others_in_the_model():
    optimizer = told()
    plan = Plan(np.ones((4, 1)), {"strain": "B", "dose": 1})
    optimizer.tell(plan, {"titre": 12})
    complete = told()
    complete.tell(plan, {"titre": 12, "impurity": 4})
    assert_array_equal(optimizer.predict(plan)["titre"], complete.predict(plan)["titre"])
    assert optimizer.predict(plan)["titre"].median > told().predict(plan)["titre"].median + 0.1
    assert optimizer.best_value < 12 and not optimizer.feasible[-1] and "0 failed" in repr(optimizer)
    optimizer.tell(optimizer.ask(), {"titre": None, "impurity": 0.5})
    optimizer.tell(tuple(optimizer.ask()), pd.NA)
    assert SPACE.contains(optimizer.ask()) and "1 failed" in repr(optimizer)


@pytest.mark.parametrize(
    "form",
    [
        lambda table: table.iloc[:, ::-1],
        lambda table: table.to_dict("records"),
        lambda table: table.to_dict("list"),
        lambda table: {name: column.to_numpy() for name, column in table.items()},
        lambda table: [row for _, row in table.iterrows()],
        lambda table: pl.DataFrame(table.to_dict("list")),
    ],
)
def test_outcomes_and_settings_in_any_form(form):
    optimizer = Optimizer(SPACE, **GOALS)
    optimizer.tell(PATHS, form(OUTCOMES), settings=form(SETTINGS))
    optimizer.tell(PATHS[0], OUTCOMES.loc[0], settings=SETTINGS.loc[0], repeats=True)
    expected = pd.concat([SETTINGS, OUTCOMES], axis=1).loc[[0, 1, 2, 0]]
    assert (
        optimizer.to_frame().iloc[:, 2:6].astype(str).to_numpy().tolist()
        == expected.astype({"titre": float}).astype(str).to_numpy().tolist()
    )
    assert (optimizer.best_value, optimizer.best_settings) == (1, {"strain": "B", "dose": 0.5})


def test_outcomes_and_settings_are_matched_by_id():
    optimizer, runs = Optimizer(SPACE, **GOALS), pd.Index(["x", "y", "z"], name="run")
    paths = pd.DataFrame(PATHS[..., 0], runs)
    optimizer.tell(paths, OUTCOMES.set_index(runs)[::-1], settings=dict(SETTINGS.set_index(runs).iloc[[1, 2, 0]]))
    assert optimizer.values.tolist() == [1, 2, 3] and optimizer.to_frame()["strain"].tolist() == ["B", "A", "C"]


@pytest.mark.parametrize("paths", [PATHS, pd.DataFrame(PATHS[..., 0])])
@pytest.mark.parametrize("other_ids", [["z", "y", "x"], ["x", "y", "w"]])
def test_indexes_that_disagree_are_not_paired_by_position(paths, other_ids):
    optimizer = Optimizer(SPACE, **GOALS)
    outcomes, settings = (table.set_axis(["x", "y", "z"]) for table in (OUTCOMES, SETTINGS))
    for values, given in [
        (outcomes, settings.set_axis(other_ids)),
        (dict(outcomes) | {"impurity": outcomes["impurity"].set_axis(other_ids)}, settings),
        (OUTCOMES.to_dict("list"), dict(settings) | {"dose": settings["dose"].set_axis(other_ids)}),
        (dict(outcomes), dict(settings.set_axis(other_ids))),
    ]:
        with pytest.raises(ValueError, match="differ in their ids or their order"):
            optimizer.tell(paths, values, settings=given)
    with pytest.raises(ValueError, match="the outcomes and the settings"):
        Optimizer(SPACE).tell(PATHS, OUTCOMES["titre"], settings=SETTINGS[::-1])
    optimizer.tell(paths, outcomes, settings=dict(settings))
    assert optimizer.values.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        ({"titre": 1, "impurty": 0}, {}, "Unknown name 'impurty'.* Did you mean 'impurity'"),
        ({"titre": 1, "volume": 0}, {}, r"Unknown name 'volume'.* \(None, None\)"),
        (3.0, {}, "by name"),
        ([3.0, 0.1], {}, "by name"),
        ({"titre": "high"}, {}, "'titre' .* holds text"),
        ({"titre": [1, 2]}, {}, "1 paths but 2 values"),
        ({"impurity": np.inf}, {}, r"impurity of path 0 is \+inf"),
        (None, {"strain": "D"}, r"'strain' must be one of \['A', 'B', 'C'\], got 'D'"),
        (None, {"dose": np.nan}, "'dose' must be a finite number"),
        (None, {"doze": 1}, "Did you mean 'dose'"),
        (None, None, "no value for the setting 'strain'"),
    ],
)
def test_a_bad_outcome_or_setting_is_named(values, settings, message):
    optimizer = Optimizer(SPACE, **GOALS)
    plan = optimizer.ask()
    with pytest.raises(ValueError, match=message):
        optimizer.tell(plan.path, values, settings=None if settings is None else plan.settings | settings)
    assert (len(optimizer.values), len(optimizer.pending)) == (0, 1)


@pytest.mark.parametrize(
    ("goals", "message"),
    [
        ({"objectives": "titre", "constraints": {"impurity": (2, 1)}}, "limits of 'impurity' conflict"),
        ({"objectives": "titre", "constraints": {"impurity": 0.35}}, r"\(low, high\)"),
        ({"constraints": {"impurity": (0, 1)}}, "name the outcome to maximise"),
        ({"objectives": ["titre", "titre"]}, "distinct"),
        ({"objectives": "dose"}, "both a setting and an outcome"),
    ],
)
def test_bad_goals_spend_no_trial(goals, message):
    with pytest.raises(ValueError, match=message):
        maximize(lambda *_, **__: pytest.fail("a trial was run"), SPACE, **goals)


def test_a_problem_brings_its_own_goals():
    problem = problems.Problem(SPACE, culture, **GOALS)
    assert maximize(problem, SPACE, 4, verbose=False).constraints == GOALS["constraints"]
    assert maximize(problem, SPACE, 4, constraints={}, verbose=False).feasible.all()
    with pytest.raises(ValueError, match="Did you mean 'titre'"):
        maximize(problem, SPACE, objectives="titer")
    with pytest.raises(ValueError, match="Say which to maximise") as caught:
        maximize(culture, SPACE, verbose=False)
    assert "f returned {'titre'" in caught.value.__notes__[0]


def test_a_late_outcome_completes_its_trial_and_reaches_the_models():
    plans = SPACE.sample(12)
    outcomes = [culture(path, **settings) for path, settings in plans]
    late = Optimizer(SPACE, **GOALS, first_trials=12)
    late.ask(12)
    late.tell(plans, [{"titre": own["titre"]} if row in (1, 5) else own for row, own in enumerate(outcomes)])
    late.cancel(late.ask())  # which fits the models without those two
    late.tell(plans[1], {"impurity": outcomes[1]["impurity"]})
    row = pd.read_csv(io.StringIO(late.to_frame().to_csv())).loc[[5]]
    late.tell(row.assign(impurity=outcomes[5]["impurity"]))

    punctual = Optimizer(SPACE, **GOALS, first_trials=13)
    punctual.tell(punctual.ask(12), outcomes)
    punctual.cancel(punctual.ask())
    punctual.first_trials = 12
    pd.testing.assert_frame_equal(late.to_frame()[:12], punctual.to_frame()[:12])
    np.testing.assert_equal(tuple(late.ask()), tuple(punctual.ask()))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"titre": 1}, {"titre": 2}),
        ({"titre": 1}, {"titre": 2, "impurity": 0}),
        ({"titre": 1, "impurity": 0}, {"impurity": 1}),
        ({"titre": 1}, None),
        (None, {"titre": 1}),
    ],
)
def test_any_other_result_of_the_same_plan_is_a_new_trial(first, second):
    optimizer = Optimizer(PLAIN, **GOALS)
    optimizer.tell(PATHS[0], first)
    optimizer.tell(PATHS[0], second)
    assert len(optimizer.values) == 2


def test_a_late_outcome_of_a_repeated_plan_must_say_which_trial_it_is_of():
    optimizer = Optimizer(PLAIN, **GOALS)
    optimizer.tell(PATHS[[0, 0]], {"titre": [1, 2]})
    with pytest.raises(ValueError, match=r"any of the trials \[0, 1\]"):
        optimizer.tell(PATHS[0], {"impurity": 0.5})
    optimizer.tell(PATHS[0], {"titre": 2, "impurity": 0.5})
    optimizer.tell(PATHS[0], {"impurity": 0.25})
    assert optimizer.to_frame()["impurity"].tolist() == [0.25, 0.5]


def test_a_plan_that_was_asked_for_again_is_a_new_trial():
    optimizer = Optimizer(PathSpace([(1, 1)], 2), **GOALS)
    optimizer.tell(optimizer.ask(), {"titre": 1})
    optimizer.tell(optimizer.ask(), {"impurity": 0})
    assert (len(optimizer.values), len(optimizer.pending)) == (2, 0)


@pytest.mark.parametrize(
    ("labels", "needs_the_cure"),
    [
        (["01", "02", "1e3"], False),
        (["A", 2, (3, 4), True], False),
        (["true", "FALSE"], False),
        ([0.1 + 0.2, 1 / 7, 3], False),
        ([pd.Timestamp("2024-01-01 12:00"), " x,y"], False),
        (["None", "lactose"], True),
        (["NA", "N/A", "nan"], True),
        (["1", "01"], True),
    ],
)
def test_categories_come_back_from_a_csv_file_or_the_error_gives_the_cure(labels, needs_the_cure):
    space = PathSpace([(0, 1)], 2, settings={"inducer": labels})
    first, second = Optimizer(space), Optimizer(space)
    first.tell([([0, 1], {"inducer": label}) for label in labels], [None, *range(1, len(labels))])
    text = first.to_frame().to_csv()
    if needs_the_cure:
        with pytest.raises(ValueError, match=r"dtype={'inducer': str}, keep_default_na=False, na_values=\[''\]\)"):
            second.tell(pd.read_csv(io.StringIO(text)))
    else:
        second.tell(pd.read_csv(io.StringIO(text)))
    second.tell(
        pd.read_csv(io.StringIO(text), dtype={"inducer": str}, keep_default_na=False, na_values=[""]), repeats=True
    )
    assert second.to_frame()["inducer"].tolist() == labels * (1 if needs_the_cure else 2)


@pytest.mark.parametrize("labels", [[1, "01"], ["2", 2], [True, "true"]])
def test_categories_that_a_csv_file_would_swap_are_refused(labels):
    with pytest.raises(ValueError, match="would confuse"):
        PathSpace([(0, 1)], settings={"lot": labels})


def test_a_proposal_is_closed_only_by_its_own_category():
    optimizer = Optimizer(SPACE)
    path, settings = optimizer.ask(settings={"strain": "B"})
    optimizer.tell(path, 1, settings=settings | {"strain": "A"})
    assert optimizer.pending[0].settings == settings and settings["strain"] == "B"
    optimizer.tell(path, 1, settings=settings | {"dose": round(settings["dose"], 1)})
    assert optimizer.pending == []


@pytest.mark.parametrize("names", [None, ["feed", "heat"]])
def test_the_table_of_trials_is_told_back(names):
    space = PathSpace([(0, 1), (5, 9)], 12, settings={"strain": ["A", "B"], "fan": range(3)})
    first, second = (Optimizer(space, **GOALS) for _ in range(2))
    for (path, settings), outcomes in zip(space.sample(4), [*OUTCOMES.to_dict("records"), None], strict=True):
        first.tell(pd.DataFrame(path, columns=names), outcomes, settings=settings)
    table = first.to_frame()
    assert table["heat[11]" if names else "path1[11]"].tolist() == first.paths[:, 11, 1].tolist()
    assert table["feasible"].tolist() == [True, False, False, False]
    second.tell(pd.read_csv(io.StringIO(table.to_csv())))
    first.tell(table.iloc[:, ::-1], repeats=True)
    pd.testing.assert_frame_equal(second.to_frame(), table)
    assert_array_equal(first.paths[4:], first.paths[:4])
    with pytest.raises(ValueError, match="Did you mean 'titre'"):
        second.tell(table.rename(columns={"titre": "titer"}))
    with pytest.raises(ValueError, match="steps 0 to 11 of 2 channels"):
        second.tell(table.iloc[:, :-1])
    with pytest.raises(TypeError, match="results too"):
        second.tell(first.paths[0])


@pytest.mark.parametrize(
    "naming",
    [
        {"bounds": pd.DataFrame([(0, 5), (0, 5)], ["glucose", "base"])},
        {"bounds": [(0, 5), (0, 5)], "channel_names": ["glucose", "base"]},
    ],
)
def test_a_space_fixes_the_names_of_its_channels(naming, tmp_path):
    space, run = PathSpace(steps=2, total=[10, 3], **naming), pd.DataFrame({"base": [1, 1], "glucose": [4, 4]})
    Optimizer(space).save(tmp_path / "run.pt")
    optimizer = Optimizer.load(tmp_path / "run.pt")
    with pytest.raises(ValueError, match="expected each of"):
        optimizer.tell(run.add_prefix("other "), 1)
    optimizer.tell(run, 1)
    assert optimizer.best_path.tolist() == [[4, 1], [4, 1]] and optimizer.space.contains(run)
    with pytest.raises(ValueError, match="holds a run with channel_names="):
        swapped = PathSpace(**space.arguments() | {"channel_names": ["base", "glucose"]})
        maximize(np.sum, swapped, checkpoint=tmp_path / "run.pt")


@pytest.mark.parametrize("names", ["ab", ["a"], ["a", "a"], [0, 1]])
def test_bad_names_of_channels_are_refused(names):
    with pytest.raises(ValueError, match="a distinct name for each of 2 channels"):
        PathSpace([(0, 1)] * 2, channel_names=names)


def test_a_table_of_trials_is_read_right_or_refused_in_any_column_order():
    space, names = PathSpace([(0, 1)] * 2, 12), ["glucose", "base"]
    first, second = Optimizer(space), Optimizer(space)
    first.tell([pd.DataFrame(path, columns=names) for path in space.sample(3)], [1, 2, 3])
    table = first.to_frame().sort_index(axis=1)
    for unsure in (table.drop(columns="channel order"), table.assign(**{"channel order": "base"})):
        with pytest.raises(ValueError, match="which channel"):
            second.tell(unsure)
    second.tell(table)
    second.tell(table.drop(columns="channel order"), repeats=True)
    assert_array_equal(second.paths, np.concatenate([first.paths] * 2))
    assert second.channel_names == names


def test_a_table_of_trials_stands_for_its_plans(learned):
    table = learned.to_frame().iloc[::-1, ::-1]
    assert_allclose(learned.predict(table)["titre"], learned.predict(SPACE.sample(40)[::-1])["titre"])
    with pytest.raises(ValueError, match="their own settings"):
        learned.predict(table, {"strain": "A", "dose": 1})
    with pytest.raises(ValueError, match="its own results"):
        Optimizer(SPACE, **GOALS).tell(table, table[["titre"]])
    optimizer = Optimizer(SPACE, **GOALS)
    optimizer.tell(table.drop(columns=["titre", "impurity"]), learned.to_frame()[["titre", "impurity"]])
    assert_array_equal(optimizer.values, learned.values[::-1])


def test_a_campaign_is_saved_whole(tmp_path):
    optimizer = told(11)
    optimizer.tell(optimizer.ask(), {"titre": 3})
    optimizer.ask()
    optimizer.save(tmp_path / "run.pt")
    np.testing.assert_equal(tuple(Optimizer.load(tmp_path / "run.pt").ask()), tuple(optimizer.ask()))
    with pytest.raises(ValueError, match="holds a run with constraints="):
        maximize(culture, SPACE, objectives="titre", checkpoint=tmp_path / "run.pt")


@pytest.mark.parametrize("steps", [8, 160])
def test_a_half_run_batch_spends_what_is_left_where_it_gains_most(steps):
    space, gains = PathSpace([(0, 1)], steps, duration=8, total=4), np.linspace(0, 1, steps)
    optimizer = Optimizer(space)
    paths = space.sample(16)
    optimizer.tell(paths, paths[..., 0] @ gains)
    half = steps // 2
    path = optimizer.ask(prefix=[0.5] * half)[:, 0]
    assert (path[:half] == 0.5).all() and space.contains(path)
    assert path[half:] @ gains[half:] > 0.9 * gains[-half // 2 :].sum()  # the best is full feed in the last quarter


def test_a_new_plan_for_a_running_batch_replaces_its_old_one():
    optimizer = Optimizer(SPACE)
    running, other = optimizer.ask(2)
    plan = optimizer.ask(prefix=running.path[:2].round(2), settings=running.settings)
    assert plan.settings == running.settings
    assert_array_equal([pending.path for pending in optimizer.pending], [other.path, plan.path])


def test_a_running_batch_needs_all_its_settings():
    with pytest.raises(ValueError, match=r"Say what \['dose'\]"):
        Optimizer(SPACE).ask(prefix=[0.5], settings={"strain": "B"})


def test_plans_that_begin_alike_are_told_apart_by_the_user():
    optimizer = Optimizer(PathSpace([(0, 4)], 6, start=0))
    paths = optimizer.ask(3)
    with pytest.raises(ValueError, match=r"\[0, 1, 2\] all begin like this prefix"):
        optimizer.ask(prefix=[0])
    revised = optimizer.ask(prefix=[0], replaces=paths[1])
    unplanned = optimizer.ask(prefix=[0], replaces=[])
    assert_array_equal(optimizer.pending, [paths[0], paths[2], revised, unplanned])


def test_a_batch_that_strayed_names_its_plan_or_gets_a_warning():
    optimizer = Optimizer(SPACE)
    running = optimizer.ask()
    strayed = {"prefix": (running.path[:2] + 0.5) % 1, "settings": running.settings}
    with pytest.warns(UserWarning, match="none is replaced"):
        first = optimizer.ask(**strayed)
    second = optimizer.ask(**strayed, replaces=running)
    third = optimizer.ask(**strayed, replaces=first.path)
    with pytest.raises(ValueError, match="not pending"):
        optimizer.ask(**strayed, replaces=running)
    with pytest.raises(ValueError, match="goes with a prefix"):
        optimizer.ask(replaces=third)
    assert_array_equal([plan.path for plan in optimizer.pending], [second.path, third.path])
    optimizer.ask(**strayed, replaces=[])
    assert len(optimizer.pending) == 3


def test_a_prefix_with_no_way_on_is_refused():
    space = PathSpace([(0, 1)], 4, total=2, rate=0.5, settings={"dose": (0, 1)})
    optimizer = Optimizer(space)
    for options, message in [
        ({"prefix": [1, 1], "settings": {"dose": 1}}, "total=0, but the lowest path uses 0.5"),
        ({"prefix": [0] * 4, "settings": {"dose": 1}}, "fewer than 4 steps"),
        ({"prefix": [0, np.nan], "settings": {"dose": 1}}, "NaN"),
        ({"prefix": [0]}, r"Say what \['dose'\]"),
        ({"settings": {"dose": 2}}, "'dose' must be in"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.ask(**options)
    with pytest.warns(UserWarning, match="prefix breaks a limit: in channel 0, rate=0.5, but .* 0.9"):
        plan = optimizer.ask(prefix=[0, 0.9], settings={"dose": 1})
    with pytest.warns(UserWarning, match="outside"):
        optimizer.tell(plan, 1)
    assert plan.path[2] >= 0.4 and plan.path.sum() <= 2 and not optimizer.feasible.any()


def test_intervals_hold_the_outcomes_of_new_plans(learned):
    plans = SPACE.sample(200, seed=1)
    truth = pd.DataFrame([culture(path, **settings) for path, settings in plans])
    for name, (median, low, high) in learned.predict(plans, level=0.9).items():
        assert np.std(median - truth[name]) < 0.25 * truth[name].std()
        assert ((low < truth[name]) & (truth[name] < high)).mean() > 0.75
        assert np.median(high - low) < truth[name].std()


def test_the_models_samples_have_the_predicted_quantiles(learned):
    plans, model = SPACE.sample(3, seed=1), learned.model
    posterior = model.posterior(model.pack(plans))
    torch.manual_seed(0)
    samples = posterior.rsample(torch.Size([20_000])).numpy()
    spread = samples.std(0)
    predicted = np.stack(list(learned.predict(plans, level=2 * norm.cdf(1) - 1).values()), -1)
    assert_allclose((np.quantile(samples, norm.cdf([0, -1, 1]), axis=0) - predicted) / spread, 0, atol=0.06)
    assert_allclose((posterior.mean.numpy() - samples.mean(0)) / spread, 0, atol=0.03)
    assert_allclose(posterior.variance.sqrt(), spread, rtol=0.03)

    rows = model.pack(plans).requires_grad_()
    titre = LinearMCObjective(torch.tensor([1.0, 0.0], dtype=torch.float64))
    qLogExpectedImprovement(model, best_f=-10, objective=titre)(rows[:, None]).sum().backward()
    assert (rows.grad[:, :4].sum(1) > 0).all()  # more feed is more titre


def test_nothing_is_predicted_before_there_is_a_model():
    optimizer = Optimizer(PLAIN, **GOALS)
    optimizer.tell(PATHS[:2], {"titre": [1, 2], "impurity": [0, 0]})
    with pytest.raises(ValueError, match="'impurity' has no model"):
        optimizer.predict(PATHS)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_warp_rises_and_is_undone_everywhere(sign):
    seen = torch.tensor([3.0, 1, 1, 2.5, -1e6, 0, 4], dtype=torch.float64)
    warp = Warp(sign, *knots(sign * seen), knee=0.3, spread=0.7, offset=0.2)
    values = torch.tensor([-1e7, -1e6, -5, 0.5, 1, 3.9, 4, 50], dtype=torch.float64)
    assert (warp.scores(values).diff() > 0).all()
    assert_allclose(warp.undo(warp.scores(values)), values, rtol=1e-6)


def test_an_objective_that_has_never_varied_leaves_the_search_to_chance():
    optimizer, paths = Optimizer(PLAIN, **GOALS), PLAIN.sample(11)
    optimizer.tell(paths[:10], {"titre": 0, "impurity": paths[:10].mean((1, 2))})
    assert_array_equal(optimizer.ask(), paths[10])
