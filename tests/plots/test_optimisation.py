import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpsig.bo import Optimizer, PathSpace
from gpsig.plots import plot_pareto, plot_progress, plot_schedule

SPACE = PathSpace([(0, [1, 2, 3]), (5, 9)], 3, duration=6, settings={"strain": ["A"]})
NO_RECOMMENDATION = "Best measured, with no recommendation yet"
RESULTS = {"a": [5, 1, None, 3, 2], "b": [5, 4, None, 1, 0], "c": [2, 0, None, 0, 0]}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def told(objectives):
    optimizer = Optimizer(SPACE, objectives=objectives, constraints={"b": (None, None), "c": (None, 1)})
    paths = [pd.DataFrame(plan.path, columns=["feed", "heat"]) for plan in SPACE.sample(5)]
    optimizer.tell(paths, RESULTS, settings={"strain": "A"})
    return optimizer


def test_progress_counts_only_feasible_trials():
    ax = plot_progress(told("a"))
    best, failed = ax.lines
    assert_array_equal(best.get_ydata(), [np.nan, 1, 1, 3, 3])
    assert failed.get_xdata().tolist() == [2] and ax.collections[1].get_offsets().tolist() == [[0, 5]]


def test_progress_has_the_tables_numbers_and_tells_a_missing_objective_from_a_failure():
    optimizer = told("a")
    optimizer.correct(3, {"a": None})
    marks = {line.get_label(): line.get_xdata().tolist() for line in plot_progress(optimizer).lines}
    assert marks == {"best measured so far": optimizer.to_frame().index.tolist(), "failed": [2], "no a yet": [3]}


def test_the_schedule_is_the_recommended_one_and_not_the_luckiest():
    optimizer = Optimizer(PathSpace([(0, 1)], steps=2))
    optimizer.tell([[0.8, 0.8]] * 6, [1.0, 1.1, 0.9, 1.2, 0.8, 1.0])
    optimizer.tell([[0.2, 0.2]] * 6, [0.0, 0.1, 1.3, 0.2, -0.1, 0.0])
    (ax,) = plot_schedule(optimizer)
    assert ax.patches[1].get_data().values.tolist() == [0.8, 0.8] and "1.3" not in ax.get_title()


def test_while_nothing_is_safe_enough_the_schedule_is_the_best_feasible_trials():
    optimizer = told("a")
    feed, heat = plot_schedule(optimizer)
    assert_array_equal(heat.patches[1].get_data().values, optimizer.paths[3, :, 1])
    assert [part.tolist() for part in feed.patches[0].get_data()] == [[1, 2, 3], [0, 2, 4, 6], [0, 0, 0]]
    assert (feed.get_title(), heat.get_ylabel()) == (f"{NO_RECOMMENDATION}\na 3, b 1, c 0\nstrain A", "heat")


def test_a_proposal_or_a_bare_path_is_drawn_too():
    optimizer = told("a")
    plan = optimizer.ask()
    table = pd.DataFrame(plan.path, columns=["feed", "heat"])[["heat", "feed"]]
    for given, title in [(plan, "strain A"), (plan.path, ""), (table, "")]:
        feed, _ = plot_schedule(optimizer, given)
        assert_array_equal(feed.patches[1].get_data().values, plan.path[:, 0])
        assert feed.get_title() == title


def test_several_objectives_ask_for_a_choice():
    optimizer = told(["a", "b"])
    assert plot_pareto(optimizer, objectives=("b", "a")).lines[0].get_xydata().tolist() == [[1, 3], [4, 1]]
    assert plot_schedule(optimizer, optimizer.pareto[1])[0].get_title().startswith("a 1, b 4")
    assert plot_progress(optimizer, objective="b").lines[0].get_ydata()[-1] == 4
    for plot, message in [(plot_progress, "one of"), (plot_schedule, "pareto")]:
        with pytest.raises(ValueError, match=message):
            plot(optimizer)
    with pytest.raises(ValueError, match="two of the objectives"):
        plot_pareto(told("a"))
