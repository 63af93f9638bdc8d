"""Which target belongs to which path."""

import datetime as dt
import enum
from collections import deque
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xarray as xr

from gpsig.data.reading import read_paths
from gpsig.data.targets import (
    are_correct,
    as_values,
    class_positions,
    find_classes,
    read_labels,
    read_targets,
    read_weights,
)

POSITION, ID, ASK = [10, 20, 30], [20, 30, 10], "To match by id.*To match by position"


def index(values, name=None):
    return pd.Index(list(values), name=name)


def wide(ids):
    return pd.DataFrame(np.zeros((3, 2)), index=ids)


def long(ids):
    return pd.DataFrame(np.zeros((6, 1)), index=pd.MultiIndex.from_product([ids, [0, 1]], names=[ids.name, "t"]))


@pytest.mark.parametrize(
    ("paths", "target_index", "for_models", "for_scikit_learn"),
    [
        (np.zeros((3, 2)), index("cab"), POSITION, POSITION),
        (wide(index([0, 1, 2])), index([2, 0, 1]), ASK, ASK),
        (wide(index([1, 2, 0])), index([0, 1, 2]), ASK, ASK),
        (wide(index([0, 1, 2])), index([2, 0, 1], "id"), ASK, ASK),
        (wide(index([0, 1, 2])), index([7, 0, 1]), POSITION, POSITION),
        (wide(index("abc")), index([2, 0, 1]), POSITION, POSITION),
        (wide(index("abc")), index("abc"), POSITION, POSITION),
        (wide(index("abc")), index("cab"), ID, ASK),
        (wide(index([5, 6, 7], "id")), index([7, 5, 6], "id"), ID, ASK),
        (wide(index([0, 1, 2], "id")), index([2, 0, 1]), ASK, ASK),
        (wide(index("aab")), index("aab"), POSITION, POSITION),
        (wide(index("abc")), index("abd"), "no entry for path 'c'", "no entry for path 'c'"),
        (xr.DataArray(np.zeros((3, 2, 1)), dims=["id", "t", "c"]), index([2, 0, 1], "id"), POSITION, POSITION),
        (xr.DataArray(np.zeros((3, 2, 1)), {"id": list("abc")}, ["id", "t", "c"]), index("cab"), ID, ASK),
        (long(index("abc")), index("cab"), ID, ID),
        (long(index([0, 1, 2], "id")), index([2, 0, 1]), ASK, ASK),
        (long(index([0, 1, 2])), index([2, 0, 1], "id"), ASK, ASK),
        (long(index([0, 1, 2])), index([7, 5, 6], "id"), POSITION, POSITION),
        ([path for _, path in long(index("abc")).groupby(level=0)], index("cab"), ID, ASK),
    ],
)
def test_only_ids_reorder_and_doubt_is_an_error(paths, target_index, for_models, for_scikit_learn):
    ids, given = read_paths(paths).ids, pd.Series(POSITION, target_index)
    for scikit_learn, expected in ((False, for_models), (True, for_scikit_learn)):
        for read in (read_targets, read_labels, read_weights):
            if isinstance(expected, str):
                with pytest.raises(ValueError, match=expected):
                    read(given, 3, ids, scikit_learn=scikit_learn)
            else:
                found = read(given, 3, ids, scikit_learn=scikit_learn)
                assert getattr(found, "values", found).tolist() == expected


def test_more_targets_than_paths_can_only_be_matched_by_id():
    targets = xr.DataArray([1, 2, 3, 4], {"id": list("dcba")})
    assert read_targets(targets, 3, read_paths(wide(index("abc"))).ids, scikit_learn=True).values.tolist() == [4, 3, 2]


@pytest.mark.parametrize("hold", [lambda y: y, np.asarray])
def test_a_target_for_each_row_of_a_long_table_names_the_cure(hold):
    table = long(index("abc"))
    with pytest.raises(ValueError, match=r"3 paths but 6 targets.*groupby.*cross-validate"):
        read_targets(hold(table[0]), 3, read_paths(table).ids)


def test_outputs_are_matched_by_name():
    table = pd.DataFrame({"b": [1], "a": [2]})
    assert read_targets(table, 1, names=["a", "b"]).values.tolist() == [[2, 1]]
    with pytest.raises(ValueError, match=r"Pass targets\[\['a', 'b'\]\]"):
        read_targets(table, 1, names=["a", "b"], scikit_learn=True)


@pytest.mark.parametrize(
    "missing",
    [[1, None], [1.0, np.nan], np.ma.masked_equal([1, 9], 9), pl.Series([1, None]), pd.array([1, None], dtype="Int64")],
)
def test_every_mark_of_a_missing_target(missing):
    for read in (read_targets, read_labels, read_weights):
        with pytest.raises(ValueError, match="of path 1 is missing"):
            read(missing, 2)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["b", "a", "b"], ["a", "b"]),
        (pl.Series(["b", "a", "b"], dtype=pl.Categorical), ["a", "b"]),
        (np.array(["b", "a", "b"], dtype="T"), ["a", "b"]),
        (list(torch.tensor([1, 0, 1])), [0, 1]),
        ([(1, "a"), (0, "z"), (1, "a")], [(0, "z"), (1, "a")]),
        (np.array([["b"], ["a"], ["b"]]), ["a", "b"]),
        (np.array([1, 0, 1], "M8[D]"), [dt.date(1970, 1, 1), dt.date(1970, 1, 2)]),
        (np.array([1, 0, 1], "M8[ns]"), [pd.Timestamp(0), pd.Timestamp(1)]),
    ],
)
def test_classes_are_sorted_and_keep_their_type(labels, classes):
    array = read_labels(labels, 3)
    assert as_values(find_classes(array)) == classes
    assert class_positions(array, classes).tolist() == [1, 0, 1]


def test_labels_that_cannot_be_sorted_keep_their_first_order():
    assert find_classes(read_labels(["1", 1, "1", 0.5], 4)).tolist() == ["1", 1, 0.5]


@pytest.mark.parametrize("labels", [[2**63 + 1, 2**63 + 2, -1], [b"a\0", b"a", b"b"], ["a\0", "a", "b"]], ids=repr)
def test_labels_that_numpy_would_merge_stay_apart(labels):
    assert find_classes(read_labels(labels, 3)).tolist() == sorted(labels)


@pytest.mark.parametrize("kind", [enum.IntEnum, enum.StrEnum])
@pytest.mark.parametrize(
    "hold", [list, deque, iter, lambda y: dict(enumerate(y)).values(), partial(pd.Series, dtype=object)]
)
def test_members_of_an_enum_stay_members(kind, hold):
    members = list(kind("Level", "LOW HIGH"))
    assert all(found is member for found, member in zip(read_labels(hold(members), 2), members, strict=True))


@pytest.mark.parametrize("labels", ["ab", {"a", "b"}, {"a": 0, "b": 1}, 2])
def test_what_has_no_label_for_each_position_is_refused(labels):
    with pytest.raises(ValueError, match="Expected one label for each path"):
        read_labels(labels, 2)


def test_a_new_label_is_wrong_but_labels_of_another_kind_are_refused():
    classes = np.array([0, 1])
    assert are_correct(classes, np.array([0.0, 7.0]), classes).tolist() == [True, False]
    with pytest.raises(ValueError, match="can never equal"):
        are_correct(classes, classes.astype(str), classes)
