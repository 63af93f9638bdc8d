"""What `tell` and `cancel` make of paths and results in each form that users hold them."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xarray as xr
from numpy.testing import assert_array_equal

from gpsig.bo import Optimizer, PathSpace

PATHS = np.arange(24.0).reshape(3, 4, 2)
ONE_CHANNEL = PATHS[..., :1]
NAMES = ["feed", "heat"]
STEPS = ["t0", "t1", "t2", "t3"]
RUNS = pd.Index(["a", "b", "c"], name="run")
DAYS = pd.date_range("2020", periods=4)
FRAMES = [pd.DataFrame(path, columns=NAMES) for path in PATHS]
LONG = pd.DataFrame(PATHS.reshape(-1, 2), pd.MultiIndex.from_product([RUNS, DAYS]), NAMES)
WIDE = pd.DataFrame(PATHS[..., 0], RUNS, STEPS)


def fresh(channels=2):
    return Optimizer(PathSpace([(0, 30)] * channels, steps=4))


def told(paths, values=(1, 2, 3), channels=2):
    optimizer = fresh(channels)
    optimizer.tell(paths, values)
    return optimizer


@pytest.mark.parametrize(
    "paths",
    [
        PATHS.astype(int).tolist(),
        np.asfortranarray(PATHS),
        np.vectorize(Decimal)(PATHS),
        torch.tensor(PATHS).float().requires_grad_(),
        FRAMES,
        [FRAMES[0], FRAMES[1][NAMES[::-1]], PATHS[2]],
        [pl.DataFrame(path, NAMES, orient="row") for path in PATHS],
        LONG,
        xr.DataArray(PATHS, {"run": RUNS, "day": DAYS, "channel": NAMES}),
    ],
)
def test_several_paths_in_any_form(paths):
    assert_array_equal(told(paths).paths, PATHS)


@pytest.mark.parametrize("paths", [WIDE, PATHS[..., 0].tolist(), LONG["feed"], [row for _, row in WIDE.iterrows()]])
def test_several_paths_of_one_channel(paths):
    assert_array_equal(told(paths, channels=1).paths, ONE_CHANNEL)


@pytest.mark.parametrize(
    "path",
    [
        PATHS[0].tolist(),
        FRAMES[0],
        LONG.loc["a"],
        LONG.loc[["a"]],
        pl.DataFrame(PATHS[0], NAMES, orient="row"),
        xr.DataArray(PATHS[0]),
        [pd.Series({"feed": 0, "heat": 1}), *(row[::-1] for _, row in FRAMES[0][1:].iterrows())],
    ],
)
def test_one_path_in_any_form(path):
    assert_array_equal(told(path, 1).paths, PATHS[:1])
    assert_array_equal(fresh().space.check(path), PATHS[0])


@pytest.mark.parametrize(
    "values",
    [
        [1, None, Decimal(3)],
        [1, np.ma.masked, 3],
        np.ma.masked_equal([1, 9999, 3], 9999),
        torch.tensor([[1], [-np.inf], [3]]),
        pd.Series([1, pd.NA, 3], dtype="Int64"),
        pd.DataFrame({"titre": [1, np.nan, 3]}),
        pl.Series([1, None, 3]),
    ],
)
def test_a_missing_result_is_a_failed_trial(values):
    optimizer = told(PATHS, values)
    assert_array_equal(optimizer.values, [1, np.nan, 3])
    assert optimizer.best_value == 3


@pytest.mark.parametrize("value", [None, np.nan, pd.NA, np.ma.masked, -np.inf])
def test_one_missing_result(value):
    assert_array_equal(told(PATHS[0], value).values, [np.nan])


def test_results_are_matched_by_id():
    assert_array_equal(told(LONG, pd.Series({"c": 3, "a": 1, "b": 2})).values, [1, 2, 3])
    assert_array_equal(told(PATHS, pd.Series([1, 2, 3], index=[2, 0, 1])).values, [1, 2, 3])


@pytest.mark.parametrize(("first", "paths"), [(LONG, PATHS), (WIDE, ONE_CHANNEL)])
def test_columns_are_remembered_and_matched_by_name(first, paths, tmp_path):
    told(first, channels=paths.shape[-1]).save(tmp_path / "run.pt")
    optimizer = Optimizer.load(tmp_path / "run.pt")
    optimizer.tell(first.iloc[:, ::-1], [4, 5, 6])
    optimizer.tell(paths, [7, 8, 9])
    assert_array_equal(optimizer.paths, np.concatenate([paths] * 3))
    with pytest.raises(ValueError, match="columns"):
        optimizer.tell(first.add_prefix("other "), [4, 5, 6])


def test_a_row_of_a_wide_table_is_matched_by_name():
    optimizer = told(WIDE, channels=1)
    optimizer.tell(WIDE.loc["b"][::-1], 4)
    assert_array_equal(optimizer.best_path, ONE_CHANNEL[1])


def test_a_proposal_is_cancelled_by_name():
    optimizer = told(FRAMES)
    proposals = optimizer.ask(2)
    optimizer.cancel(pd.DataFrame(proposals[0], columns=NAMES)[NAMES[::-1]])
    assert_array_equal(optimizer.pending, proposals[1:])


@pytest.mark.parametrize("path", [PATHS[0].copy(), PATHS[:1].copy(), torch.tensor(PATHS[:1])])
def test_the_record_is_a_copy(path):
    optimizer = told(path, 1)
    path += 1
    assert_array_equal(optimizer.paths, PATHS[:1])


def test_telling_nothing_changes_nothing():
    assert told([], []).paths.shape == (0, 4, 2)


@pytest.mark.parametrize(
    ("paths", "values", "message"),
    [
        (np.zeros((7, 2)), 1, r"\(4, 2\), got \(7, 2\)"),
        (PATHS[0].T, 1, r"\(4, 2\), got \(2, 4\)"),
        ([PATHS[0], PATHS[1, :3]], [1, 2], r"Path 1 must have .* got \(3, 2\)"),
        (np.full((4, 2), np.nan), 1, "NaN"),
        (np.ma.masked_equal(PATHS, 23), [1, 2, 3], "Path 2 is missing.* step 3 of channel 1"),
        (LONG.loc["a"].set_axis(DAYS[[0, 1, 1, 3]]), 1, "times of path 0"),
        (LONG.swaplevel(), [1, 2, 3, 4], r"got \(3, 2\)"),
        (pd.concat(FRAMES, keys=RUNS).rename("t{}".format, level=1), [1, 2, 3], "is text"),
        (FRAMES[0].astype(str), 1, "text"),
        (pd.DataFrame(PATHS[0])[[1, 0]], 1, "numbered"),
        (FRAMES, 1, "3 paths but 1 values"),
        (FRAMES, [1, 2, np.inf], r"path 2 is \+inf"),
        (FRAMES, ["1", "2", "3"], "text"),
        (FRAMES, np.ones((3, 2)), "one number"),
        (LONG, pd.Series({"a": 1, "b": 2, "d": 3}), "no entry for path 'c'"),
    ],
)
def test_a_bad_tell_changes_nothing(paths, values, message):
    optimizer = fresh()
    optimizer.ask()
    with pytest.raises(ValueError, match=message):
        optimizer.tell(paths, values)
    assert (len(optimizer.values), len(optimizer.pending)) == (0, 1)
    with pytest.raises(ValueError, match="No trial"):
        _ = optimizer.best_value
    optimizer.tell(FRAMES[0].add_prefix("other "), 1)  # the refused table fixed no names


def test_a_square_table_indexed_by_times_could_be_either_way_round():
    with pytest.raises(ValueError, match="rows or its columns"):
        told(pd.DataFrame(np.eye(4), DAYS, list("abcd")), [1, 2, 3, 4], channels=1)


@pytest.mark.parametrize(("high", "rounded"), [(20, np.floor), (20, np.ceil), (10, np.round)])
def test_a_rounded_trial_closes_its_own_proposal(high, rounded):
    optimizer = Optimizer(PathSpace([(0, high)], steps=10))
    for _ in range(4):
        proposals = optimizer.ask(2)
        optimizer.tell(rounded(proposals[1]), 1)
        assert_array_equal(optimizer.pending, proposals[:1])
        optimizer.cancel(proposals[0])


def test_earlier_data_in_whole_units_closes_no_proposal():
    optimizer = Optimizer(PathSpace([(0, 5)], steps=10))
    optimizer.ask(4)
    optimizer.tell(np.random.default_rng(0).integers(0, 6, (50, 10)), np.ones(50))
    assert len(optimizer.pending) == 4


# Times along a path. The space's steps last 2.

SHUFFLE = [2, 0, 3, 1]
TIMED_SPACE = PathSpace([(0, 30)], 4, duration=8)
VALUES = [3.0, 1.0, 4.0, 2.0]
TIMED_FORMS = {
    "series": lambda path: path,
    "table": lambda path: path.to_frame(),
    "list": lambda path: [path],
    "series of series": lambda path: pd.Series([path, None]).iloc[:1],
    "long": lambda path: pd.concat({"a": path}),
    "list of long": lambda path: [pd.concat({"a": path.to_frame()})],
    "wide": lambda path: path.to_frame().T,
    "xarray": lambda path: xr.DataArray(path.to_numpy()[None, :, None], {"t": path.index.to_numpy()}, ["id", "t", "c"]),
}


@pytest.mark.parametrize("form", TIMED_FORMS.values(), ids=TIMED_FORMS)
def test_times_order_a_path_in_any_form_or_refuse_it(form):
    optimizer = Optimizer(TIMED_SPACE)
    optimizer.tell(form(pd.Series(VALUES, [0.0, 2, 4, 6]).iloc[SHUFFLE]), 1)
    with pytest.raises(ValueError, match=r"are 0.0, 1.0, 4.0, 6.0, but the space's steps are at 0, 2, 4 and so on"):
        optimizer.tell(form(pd.Series(VALUES, [0.0, 1, 4, 6])), 1)
    assert optimizer.paths[..., 0].tolist() == [VALUES]


@pytest.mark.parametrize(
    "times",
    [
        pd.Index([0, 2, 4, 6]),
        pd.Index([2, 4, 6, 8], name="hour"),
        pd.Index([0.02, 2.1, 3.95, 6]),
        pd.Index([1, 2, 3, 4], name="step"),
        pd.Index(["0", "2", "4", "6"]),
        pd.Index(["8:00", "10:00", "12:00", "14:00"]),
        pd.CategoricalIndex(pd.IntervalIndex.from_breaks([0, 2, 4, 6, 8])),
        pd.to_timedelta([0, 2, 4, 6], unit="min"),
        pd.date_range("2024-03-28", periods=4, freq="2D", tz="Europe/Berlin"),  # across a change to summer time
        pd.date_range("2024-01-01 22:00", periods=4, freq="2h").astype(str),
        pd.period_range("2024-01", periods=4, freq="2M"),
    ],
)
def test_times_that_are_the_steps_put_a_path_or_a_prefix_in_order(times):
    path = pd.Series(VALUES, times)
    assert TIMED_SPACE.check(path.iloc[SHUFFLE])[:, 0].tolist() == VALUES
    assert Optimizer(TIMED_SPACE).ask(prefix=path.iloc[[1, 0]])[:2, 0].tolist() == VALUES[:2]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (pd.Index([0, 1, 2, 3], name="hour"), "steps are at 0, 2, 4"),
        (pd.Index([0, 3, 6, 9]), "steps are at 0, 2, 4"),
        (pd.Index([4.0, 6, 8, 10]), "steps are at 0, 2, 4"),
        (pd.Index([0, 2, 2, 6]), "steps are at 0, 2, 4"),
        (pd.Index([0, np.nan, 4, 6]), "steps are at 0, 2, 4"),
        (pd.Index([1, 0, 2, 3]), "may be row numbers"),
        (pd.Index([4, 6, 0, 2], name="hour"), "as a clock does at midnight"),
        (pd.date_range("2024", periods=4, freq="h"), "steps are 2 seconds, minutes, hours"),
        (pd.to_datetime(["2024-01-01", None, "2024-01-05", "2024-01-07"]), "steps are 2 seconds, minutes, hours"),
        (pd.Index(["2024-01-01", "2024-01-03", "2024-01-04", "2024-01-07"]), "steps are 2 seconds, minutes, hours"),
    ],
)
def test_other_times_are_refused(times, message):
    path = pd.Series(VALUES, times)
    with pytest.raises(ValueError, match=message):
        Optimizer(TIMED_SPACE).tell(path, 1)
    with pytest.raises(ValueError, match=message):
        Optimizer(TIMED_SPACE).ask(prefix=path.iloc[:3])


@pytest.mark.parametrize("labels", [range(36, 40), ["lag", "growth", "feed", "harvest"]])
def test_row_numbers_and_names_leave_a_path_as_it_is(labels):
    assert TIMED_SPACE.check(pd.Series(VALUES, labels))[:, 0].tolist() == VALUES


def test_each_path_of_a_long_table_has_its_own_order():
    assert_array_equal(told(LONG.iloc[[3, 5, 9, 0, 4, 11, 2, 7, 8, 1, 6, 10]]).paths, PATHS)
