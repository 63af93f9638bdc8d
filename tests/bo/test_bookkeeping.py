"""A campaign that is kept in a spreadsheet: told again, completed late, corrected, and laid out in its own way."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from gpsig.bo import Optimizer, PathSpace, maximize

CHANNELS = ["glucose", "amino"]
SPACE = PathSpace([(0, 2)] * 2, 4, duration=24, channel_names=CHANNELS, settings={"strain": ["A", "B"], "dose": (0, 1)})
PLAIN = PathSpace([(0, 5)], 6)
GOALS = {"objectives": "titre", "constraints": {"impurity": (None, 3)}}
BATCHES = pd.Index(["B1", "B2", "B3", "B4", "B5"], name="batch")
# B2 repeats the plan and the titre of B1, and B5 has no result.
PATHS = np.random.default_rng(0).uniform(0, 2, (4, 4, 2))[[0, 0, 1, 2, 3]]
INDEX = pd.MultiIndex.from_product([BATCHES, [0, 6, 12, 18]], names=["batch", "hour"])
FEEDS = pd.DataFrame(PATHS.reshape(-1, 2), INDEX, CHANNELS)
SETTINGS = pd.DataFrame({"strain": list("AABAB"), "dose": [0.5, 0.5, 0.2, 0.9, 0.1]}, BATCHES)
ASSAYS = pd.DataFrame({"titre": [1, 1, 32.2, 4, None], "impurity": [2, None, 1, None, None]}, BATCHES)
SHEET = SETTINGS.join(ASSAYS)


def told(sheet=SHEET):
    optimizer = Optimizer(SPACE, **GOALS)
    optimizer.tell(FEEDS.loc[sheet.index], sheet)
    return optimizer


def edited(batch, **values):
    sheet = SHEET.copy()
    for name, value in values.items():
        sheet.loc[batch, name] = value
    return sheet


# A sheet that is told again


@pytest.mark.parametrize(
    "sheet", [SHEET, edited("B4", impurity=2.5), edited("B2", impurity=2), edited("B5", titre=7), SHEET[::-1]]
)
@pytest.mark.parametrize("count", [3, 4])
def test_a_sheet_that_is_told_again_is_refused_until_it_is_said_to_hold_no_repeats(sheet, count):
    optimizer = told(SHEET[:count])
    with pytest.raises(ValueError, match=r"path 'B.' is like trial ..*repeats=False"):
        optimizer.tell(FEEDS, sheet)
    assert_frame_equal(optimizer.to_frame(), told(SHEET[:count]).to_frame())
    optimizer.tell(FEEDS, sheet, repeats=False)
    expected = told(sheet.sort_index()).to_frame().replace({"status": {"failed": "pending"}})
    assert_frame_equal(optimizer.to_frame(), expected)


def test_an_empty_row_of_a_sheet_does_not_make_a_running_batch_a_failure():
    optimizer = Optimizer(PLAIN, **GOALS)
    plans = optimizer.ask(2)
    sheet = {"titre": [1, None], "impurity": [0, None]}
    optimizer.tell(plans, sheet, repeats=False)
    assert optimizer.pending_numbers.tolist() == [1]
    optimizer.tell(plans[1], None)
    optimizer.tell(plans, sheet, repeats=False)
    assert optimizer.failed.tolist() == [False, True]


@pytest.mark.parametrize("again", [{"titre": 1, "impurity": 0}, {"impurity": 0}])
def test_an_exact_repeat_is_recorded_once_it_is_said_to_be_one(again):
    optimizer = Optimizer(PLAIN, **GOALS)
    optimizer.tell(np.ones(6), {"titre": 1, "impurity": 0})
    with pytest.raises(ValueError, match="repeats=True"):
        optimizer.tell(np.ones(6), again)
    optimizer.tell(np.ones(6), again, repeats=True)
    assert len(optimizer.values) == 2


def test_bare_numbers_that_are_told_again_are_recorded_with_a_warning():
    optimizer = Optimizer(PLAIN)
    paths = PLAIN.sample(3)
    optimizer.tell(paths[1:], [2, None])
    with pytest.warns(UserWarning, match=r"2 of these paths.* remove\(\[3, 4\]\)") as caught:
        optimizer.tell(paths, [1, 2, None])
    assert_array_equal(optimizer.values, [2, np.nan, 1, 2, np.nan])
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_a_function_may_repeat_itself_when_it_is_asked_to():
    result = maximize(lambda _: {"titre": 1}, PathSpace([(1, 1)], 2), 3, objectives="titre", verbose=False)
    assert result.values.tolist() == [1, 1, 1]
    optimizer = Optimizer(PathSpace([(0, 1)], 2, resolution=1), objectives="titre")
    for _ in range(6):  # of which at most four differ
        optimizer.tell(optimizer.ask(), 1)
    assert (len(optimizer.values), len(optimizer.pending)) == (6, 0)


@pytest.mark.parametrize("form", [lambda table: table[::-1], lambda table: pd.read_csv(io.StringIO(table.to_csv()))])
def test_the_numbers_in_the_table_of_trials_say_which_trial_a_row_is(form):
    optimizer = told()
    table = optimizer.to_frame()
    table.loc[[1, 4], ["impurity", "status"]] = [[2, "done"], [0.5, "done"]]
    optimizer.tell(form(table))
    assert_frame_equal(optimizer.to_frame(), told(edited(["B2", "B5"], impurity=[2, 0.5])).to_frame())


def test_the_trials_of_another_campaign_join_without_their_numbers():
    mine, theirs = told(SHEET.iloc[[0, 1, 2]]), told(SHEET.iloc[[0, 1, 3, 4]])
    with pytest.raises(ValueError, match="Trial 2 was run with another plan"):
        mine.tell(theirs.to_frame())
    mine.tell(theirs.to_frame().reset_index(drop=True), repeats=False)
    assert_frame_equal(mine.to_frame(), told().to_frame())


def test_a_row_that_contradicts_its_own_trial_is_refused():
    optimizer, sheet = told(), edited("B3", titre=3.22)
    for arguments, repeats in [((FEEDS, sheet), False), ((told(sheet).to_frame(),), None)]:
        with pytest.raises(ValueError, match=r"titre is 32.2, not 3.22.* correct\(2, {'titre': 3.22}\)"):
            optimizer.tell(*arguments, repeats=repeats)


# Late outcomes


@pytest.mark.parametrize("as_run", [lambda values: np.floor(100 * values) / 100, lambda values: 0.97 * values])
def test_a_late_outcome_finds_its_trial_by_the_plan_that_was_told_or_by_its_number(as_run):
    optimizer = Optimizer(SPACE, **GOALS)
    plans = optimizer.ask(3)
    runs = [(as_run(plan.path), plan.settings | {"dose": as_run(plan.settings["dose"])}) for plan in plans[:2]]
    optimizer.tell(runs, {"titre": [4, 3]})
    optimizer.tell(runs[0], {"impurity": 2.5})
    optimizer.tell(plans[1], {"impurity": 2.5}, trial=1)
    assert repr(optimizer) == "Optimizer(2 trials, 2 feasible, 0 failed, 1 pending)"
    assert_array_equal(optimizer.paths, [path for path, _ in runs])


def test_earlier_experiments_that_lie_close_together_stay_apart():
    optimizer = Optimizer(PLAIN, **GOALS)
    optimizer.tell(np.full(6, 1.0), {"titre": 4})
    optimizer.tell(np.full(6, 1.1), {"impurity": 1})
    assert len(optimizer.values) == 2


# Corrections


def test_a_corrected_campaign_is_saved_to_its_file_with_its_proposals(tmp_path):
    optimizer = told()
    plan = optimizer.ask()
    optimizer.save(tmp_path / "run.pt")
    optimizer.correct(2, {"titre": 3.22})
    optimizer.correct(3, None)
    optimizer.remove([0, 4])
    optimizer.save(tmp_path / "run.pt")
    loaded = Optimizer.load(tmp_path / "run.pt")
    expected = edited(["B3", "B4"], titre=[3.22, np.nan])[1:4]
    assert_frame_equal(loaded.to_frame()[:3], told(expected).to_frame().rename(lambda number: number + 1))
    assert_array_equal([pending.path for pending in loaded.pending], [plan.path])
    assert_array_equal(loaded.ask().path, SPACE.sample(7)[6].path)  # no random path comes twice


def test_the_model_forgets_what_is_corrected_or_removed():
    paths = PLAIN.sample(4)
    optimizer, expected = Optimizer(PLAIN), Optimizer(PLAIN)
    optimizer.tell(paths[:3], [1, 30, 3])
    optimizer.predict(paths)
    optimizer.correct(1, 2)
    assert optimizer.predict(paths[1]).median < 3
    optimizer.remove(2)
    optimizer.tell(paths[3], 3)  # the same values in the same places
    expected.tell(paths[[0, 1, 3]], [1, 2, 3])
    assert_array_equal(optimizer.predict(paths), expected.predict(paths))


@pytest.mark.parametrize("number", [5, -1, 1.5, True, "B1"])
def test_only_a_trials_number_is_taken(number):
    optimizer = told()
    for change in (lambda: optimizer.remove([0, number]), lambda: optimizer.correct(number, None)):
        with pytest.raises((TypeError, ValueError), match="trial"):
            change()
    assert_frame_equal(optimizer.to_frame(), told().to_frame())


# Layouts


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (SHEET[::-1], None),
        (SHEET, SHEET),
        (SHEET, SETTINGS),
        (ASSAYS, SHEET),
        (SHEET.drop(columns="dose"), SETTINGS[["dose"]]),
        (SHEET.to_dict("records"), None),
        (SHEET.to_dict("list"), None),
        ([row for _, row in SHEET.iterrows()], None),
        (pl.DataFrame(SHEET.to_dict("list")), None),
    ],
)
def test_one_table_may_hold_settings_and_outcomes(values, settings):
    optimizer, expected = Optimizer(SPACE, **GOALS), Optimizer(SPACE, **GOALS)
    optimizer.tell(FEEDS, values, settings=settings)
    expected.tell(FEEDS, ASSAYS, settings=SETTINGS)
    assert_frame_equal(optimizer.to_frame(), expected.to_frame())


@pytest.mark.parametrize(
    ("paths", "values", "settings", "message"),
    [
        (FEEDS.reset_index(), SHEET, None, r"set_index\(\['batch', 'hour'\]\)"),
        (FEEDS.reset_index().iloc[:, ::-1], SHEET, None, r"set_index\(\['batch', 'hour'\]\)"),
        ([log for _, log in FEEDS.reset_index().groupby("batch")], SHEET, None, "Keep one for each channel"),
        (FEEDS.assign(strain="A"), SHEET, None, "Keep one for each channel"),
        (FEEDS.assign(amino="off"), SHEET, None, "column 'amino' .* text"),
        (pd.concat({"site": FEEDS}), SHEET, None, r"must be \(id, time\)"),
        (FEEDS, SHEET.reset_index(), None, "Unknown name 'batch'.* set_index"),
        (FEEDS, SETTINGS, None, "none of the outcomes"),
        (FEEDS, SHEET, edited("B3", dose=1), "Path 'B3' has two values of 'dose'"),
        (FEEDS, ASSAYS, edited("B3", titre=1), "Path 'B3' has two values of 'titre'"),
        (FEEDS, edited("B3", dose=np.nan), None, "'dose' of path 'B3'"),
        (FEEDS, edited("B3", strain=None), None, "'strain' of path 'B3'"),
        (FEEDS, SHEET.assign(titre=[1, 1, "<LOD", 1, 1]), None, "'titre' of path 'B3'"),
        (FEEDS, SHEET.drop(columns="dose"), None, "Path 'B1' has no value for the setting 'dose'"),
    ],
)
def test_an_error_names_the_batch_and_a_cure_that_tell_has(paths, values, settings, message):
    with pytest.raises(ValueError, match=message) as caught:
        Optimizer(SPACE, **GOALS).tell(paths, values, settings=settings)
    assert "times=" not in str(caught.value)


def test_a_finer_log_is_taken_after_the_cure_that_the_error_gives():
    optimizer, log = Optimizer(SPACE, **GOALS), FEEDS.loc["B1"].reindex(range(24)).ffill()
    with pytest.raises(ValueError, match=r"Resample .* log.groupby\(log.index // 6 \* 6\).mean\(\)"):
        optimizer.tell(log, SHEET.loc["B1"])
    optimizer.tell(log.groupby(log.index // 6 * 6).mean(), SHEET.loc["B1"])
    assert optimizer.best_path == pytest.approx(PATHS[0])


def test_a_column_that_was_added_to_the_table_of_trials_is_named_with_the_cure():
    with pytest.raises(ValueError, match=r"Unknown name 'batch'.*Optimizer\(notes="):
        told().tell(told().to_frame().assign(batch=BATCHES, strains=1))
