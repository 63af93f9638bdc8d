"""One table holds a whole campaign, and a trial keeps its number for life."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

from gpsig.bo import Optimizer, PathSpace

SPACE = PathSpace(
    [(0, 2), (30, 37)], 3, channel_names=["feed", "heat"], settings={"strain": ["A", "B"], "dose": (0, 1)}
)
OPTIONS = {"objectives": "titre", "constraints": {"impurity": (None, 3)}, "notes": ["batch", "operator"]}
PLAIN = PathSpace([(0, 1)], 4)


def fresh():
    return Optimizer(SPACE, **OPTIONS)


@pytest.fixture
def campaign():
    """Earlier data, a round with a failure and a late assay, and one that is running, with a cancelled plan."""
    optimizer = fresh()
    optimizer.tell(SPACE.sample(1, seed=5), {"titre": 1.5, "impurity": 1})
    results = {"titre": [1 / 3, None, 2], "impurity": [4, None, None], "batch": ["B1", "B2", "B3"]}
    optimizer.tell(optimizer.ask(3), results, notes={"operator": "Zoë, nights"})
    optimizer.cancel(optimizer.ask(3)[1])
    optimizer.correct(4, {"batch": "B4"})
    return optimizer


def test_the_table_has_every_trial(campaign):
    table = campaign.to_frame()
    assert table["status"].tolist() == ["done", "done", "failed", "done", "pending", "cancelled", "pending"]
    assert table["round"].tolist() == [pd.NA, 0, 0, 0, 1, 1, 1]
    assert table["batch"].fillna("").tolist() == ["", "B1", "B2", "B3", "B4", "", ""]
    assert (campaign.numbers.tolist(), campaign.pending_numbers.tolist()) == ([0, 1, 2, 3], [4, 6])


EDITS = {
    "as written": lambda text: text,
    "backwards": lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
    "Excel": lambda text: "\ufeff" + (text + ("," * 16 + "\n") * 3).replace("\n", ",\r\n"),
    "spaces": lambda text: text.replace(",done,", ", Done ,").replace(",B,", ",B ,").replace("titre,", " titre ,"),
    "spaces for blanks": lambda text: text.replace(",,", ", ,"),
}


@pytest.mark.parametrize("read", [lambda file: file, str, pd.read_csv, lambda file: pd.read_csv(file, index_col=0)])
@pytest.mark.parametrize("edit", EDITS)
def test_it_comes_back_whole_from_a_csv_file(campaign, edit, read, tmp_path):
    table = campaign.to_frame()
    (file := tmp_path / "trials.csv").write_text(EDITS[edit](table.to_csv()), "utf-8", newline="")
    for optimizer in (fresh(), campaign):
        optimizer.tell(read(file))
        assert_frame_equal(optimizer.to_frame(), table)


def test_and_from_polars_and_from_a_saved_file(campaign, tmp_path):
    optimizer = fresh()
    optimizer.tell(pl.read_csv(campaign.to_frame().to_csv().encode()))
    optimizer.save(tmp_path / "run.pt")
    assert_frame_equal(Optimizer.load(tmp_path / "run.pt").to_frame(), campaign.to_frame())


def test_a_campaign_that_lives_in_a_file_goes_on_as_one_in_memory(tmp_path):
    kept = Optimizer(PLAIN, first_trials=6)
    plans = kept.ask(7)
    kept.tell(plans[:0:-1], plans[:0:-1].sum((1, 2)))
    kept.to_frame().to_csv(tmp_path / "trials.csv")
    again = Optimizer(PLAIN, first_trials=6)
    again.tell(tmp_path / "trials.csv")
    assert_array_equal(again.ask(), kept.ask())


@pytest.mark.parametrize(("separator", "word"), [(";", "semicolons"), ("\t", "tabs")])
def test_a_wrong_separator_is_named(separator, word, tmp_path):
    optimizer = Optimizer(PLAIN)
    optimizer.ask(2)
    optimizer.to_frame().to_csv(file := tmp_path / "trials.csv", sep=separator, decimal=",")
    for table in (file, pd.read_csv(file)):
        with pytest.raises(ValueError, match=word):
            optimizer.tell(table)


def test_results_and_the_plan_as_it_was_run_are_typed_into_the_table(campaign):
    table = campaign.to_frame()
    table.loc[4, ["titre", "feed[0]", "feed[1]", "round"]] = [5, 0, 2, 7]
    table.loc[3, "impurity"] = 1
    table.loc[6, "status"] = "failed"
    campaign.tell(table)
    assert campaign.to_frame().loc[4, ["status", "feed[0]", "feed[1]", "round"]].tolist() == ["done", 0, 2, 7]
    assert repr(campaign) == "Optimizer(6 trials, 2 feasible, 2 failed, 0 pending)"
    campaign.ask()
    assert campaign.to_frame().loc[7, "round"] == 8


def test_a_number_is_enough(campaign):
    campaign.tell({"trial": 3, "impurity": 1})
    campaign.tell(pd.DataFrame({"trial": [6, 4], "titre": [None, 3], "operator": ["Al", None]}))
    campaign.tell((np.tile([0, 33], (3, 1)), {"strain": "A", "dose": 0}), {"titre": 9}, trial=6)
    table = campaign.to_frame()
    assert table.loc[[3, 4, 6], "titre"].tolist() == [2, 3, 9] and len(table) == 7
    assert (table.loc[3, "impurity"], table.loc[6, "operator"], table.loc[6, "heat[1]"]) == (1, "Al", 33)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: pd.concat([table, table[-1:]]), "Several rows are trial 6"),
        (lambda table: table.assign(**{"feed[0]": 2 - table["feed[0]"].round()}), "another plan"),
        (lambda table: table.assign(status="failed"), "has results, but its row says"),
        (lambda table: table.assign(status="running"), "status of path .* 'running'"),
        (lambda table: table.assign(titre="1,5"), "'titre' holds '1,5' for path 'trial 0'"),
        (lambda table: table.assign(lot=1), r"Unknown name 'lot'.*notes=\["),
        (lambda table: table[["titre"]].rename(index={3: 60}), "no trial 60"),
        (lambda table: table.rename(index={6: 6.5}), "must be an integer"),
    ],
)
def test_a_table_that_cannot_be_right_changes_nothing(campaign, change, message):
    table = campaign.to_frame()
    with pytest.raises(ValueError, match=message):
        campaign.tell(change(table))
    assert_frame_equal(campaign.to_frame(), table)


def test_numbers_outlast_removals_and_revisions(campaign):
    campaign.remove([1, 6])
    running = campaign.pending[0]
    revised = campaign.ask(prefix=running.path[:1], settings=running.settings)
    campaign.ask()
    table = campaign.to_frame()
    assert table.index.tolist() == [0, 2, 3, 4, 5, 7]
    assert table.loc[4, ["batch", "round", "feed[2]"]].tolist() == ["B4", 1, revised.path[2, 0]]
    with pytest.raises(ValueError, match="Trial 0 is not pending"):
        campaign.cancel(trial=[7, 0])
    campaign.cancel(trial=7)
    assert campaign.pending_numbers.tolist() == [4]


def test_the_users_own_names_come_before_the_tables():
    space = PathSpace([(0, 1)], 2, settings={"round": [1, 2], "trial": ["a"]})
    first, second = (Optimizer(space, objectives="status") for _ in range(2))
    first.tell(first.ask(2)[0], {"status": 3})
    second.tell(pd.read_csv(io.StringIO(first.to_frame().to_csv())))
    assert second.to_frame()["_status"].tolist() == ["done", "pending"] and second.best_value == 3


@pytest.mark.parametrize("space", [PLAIN, PathSpace([(0, 1)], 40, total=0.5)])
def test_a_control_run_of_zeros_answers_no_proposal(space):
    optimizer = Optimizer(space)
    plans = optimizer.ask(8)
    optimizer.tell(0 * plans[0], 0.0)
    assert (
        len(optimizer.pending) >= 7
        and np.isin(np.flatnonzero(plans.sum((1, 2)) > 0.05), optimizer.pending_numbers).all()
    )


def test_the_ends_of_a_narrow_range_are_two_plans():
    optimizer = Optimizer(PathSpace([(1e9, 1e9 + 100)], 2), objectives="a", constraints={"b": (None, 1)})
    optimizer.tell([1e9, 1e9], {"a": 1.0})
    optimizer.tell([1e9 + 100, 1e9 + 100], {"b": 0.5})
    assert len(optimizer.values) == 2


@pytest.mark.filterwarnings("error")
def test_a_measured_path_that_strays_can_be_the_best_and_is_recommended_inside_the_space():
    optimizer = Optimizer(PathSpace([(31, 37)], 3))
    optimizer.tell([[33, 33, 33], [37.01, 35, 32]], [1, 5])
    assert optimizer.best_value == 5 and optimizer.best_path[0] == 37.01
    assert_allclose(optimizer.recommend()[:, 0], [37, 35, 32])


def test_a_title_above_the_names_is_the_cause_that_is_given(campaign, tmp_path):
    (file := tmp_path / "trials.csv").write_text("Spring campaign" + "," * 16 + "\n" + campaign.to_frame().to_csv())
    with pytest.raises(ValueError, match=r"'Spring campaign'.* must be on the first line"):
        fresh().tell(file)


def test_labels_survive_a_file(tmp_path):
    optimizer = Optimizer(PLAIN, notes=["batch"])
    optimizer.tell(optimizer.ask(3)[:2], {"value": [1, 2], "batch": [7, 20250304123456789], "round": ["007", 7]})
    optimizer.to_frame().to_csv(file := tmp_path / "trials.csv")
    optimizer.tell(file)
    table = optimizer.to_frame()
    assert table["batch"].tolist() == [7, 20250304123456789, None] and table["round"].tolist() == ["007", 7, 0]
    assert ",20250304123456789," in file.read_text()


def test_neither_an_old_sheet_nor_a_second_writer_brings_a_removed_trial_back(campaign, tmp_path):
    campaign.save(file := tmp_path / "run.pt")
    other = Optimizer.load(file)
    campaign.remove(1)
    campaign.save(file)
    with pytest.raises(ValueError, match="Trial 1 was removed"):
        Optimizer.load(file).tell(other.to_frame())
    with pytest.raises(FileExistsError, match="trial 1"):
        other.save(file)


@pytest.mark.parametrize(("column", "value"), [("heat[2]", np.nan), ("strain", "Z")])
def test_an_error_names_the_trial_and_not_its_position(campaign, column, value):
    table = campaign.to_frame()
    table.loc[4, column] = value
    with pytest.raises(ValueError, match="trial 4"):
        fresh().tell(table[::-1].reset_index())


def test_results_in_a_row_that_says_failed_are_refused_whoever_reads_it(campaign):
    table = campaign.to_frame()
    table.loc[2, "titre"] = 1
    for optimizer in (campaign, fresh()):
        with pytest.raises(ValueError, match="has results, but its row says"):
            optimizer.tell(table)


def test_readings_in_a_prefix_stand_for_the_nearest_set_points():
    with pytest.warns(UserWarning, match="breaks a limit"):
        plan = Optimizer(PathSpace([(0, 2)], 6, changes=2, resolution=0.1)).ask(prefix=[0.501, 0.499, 0.5, 0.501])
    assert_allclose(plan[4:], plan[4:].round(1))
