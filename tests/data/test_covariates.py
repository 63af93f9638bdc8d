import enum

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from gpsig.data.covariates import CovariateSchema
from gpsig.data.ids import NO_IDS, Ids
from gpsig.data.schema import Schema

COLUMNS = {"strain": ["B", "A", "B"], "dose": [0.5, 2, 1]}
TABLE = pd.DataFrame(COLUMNS)
PATHS = np.eye(3)
ENCODED = [[1, 0.5], [0, 2], [1, 1]]


@pytest.mark.parametrize(
    "covariates",
    [
        TABLE,
        COLUMNS,
        pl.DataFrame(TABLE.to_dict("list")),
        TABLE.to_dict("records"),
        TABLE.to_numpy(),
        TABLE.to_numpy().tolist(),
        list(TABLE.itertuples(index=False)),
        TABLE.astype({"strain": "category", "dose": "float32"}),
        TABLE.convert_dtypes(),
        {"strain": TABLE["strain"].set_axis([5, 3, 4]), "dose": torch.tensor(COLUMNS["dose"])},
    ],
)
def test_every_container_gives_the_same_numbers(covariates):
    schema, values = CovariateSchema.learn(covariates, 3)
    assert values.tolist() == ENCODED
    assert (schema.categories, schema.categorical, schema.numeric) == ([["A", "B"], None], [0], [1])
    assert CovariateSchema.from_stored(schema.to_stored()).read(TABLE, 3).tolist() == ENCODED


@pytest.mark.parametrize(
    "column", [[1, 0, 1], [True, False, True], np.array([1, 0, 1]), torch.tensor([1, 0, 1]), pd.Series([1.0, 0, 1])]
)
def test_a_single_column(column):
    assert CovariateSchema.learn(column, 3)[1].tolist() == [[1], [0], [1]]


def test_members_of_an_enum_and_categorical_numbers_are_categories():
    line = enum.IntEnum("Line", "EAST WEST")
    table = pd.DataFrame({"line": pd.Series([line.WEST, line.EAST], dtype=object), "lot": pd.Categorical([70, 30])})
    schema, values = CovariateSchema.learn(table, 2)
    assert schema.categories == [[line.EAST, line.WEST], [30, 70]]
    assert values.tolist() == [[1, 1], [0, 0]]


def test_columns_are_matched_by_name_and_rows_by_id():
    ids = Ids(["x", "y", "z"])
    schema, _ = CovariateSchema.learn(TABLE, 3)
    shuffled = TABLE.set_axis(ids.values).iloc[::-1, ::-1]
    assert schema.read(shuffled, 3, ids).tolist() == ENCODED
    assert schema.read(dict(shuffled.items()), 3, ids).tolist() == ENCODED


@pytest.mark.parametrize("ids", [Ids([2, 0, 1]), Ids([2, 0, 1], certain=False), Ids([("a", 1), ("a", 2), ("b", 1)])])
def test_rows_with_no_index_go_by_position(ids):
    for covariates in COLUMNS, TABLE.to_numpy():
        assert CovariateSchema.learn(covariates, 3, ids)[1].tolist() == ENCODED


def test_a_declared_category_needs_no_training_path():
    schema, _ = CovariateSchema.learn(pd.Categorical(["A", "A"], categories=["C", "A"]), 2)
    assert schema.read(["C"], 1).tolist() == [[0]]


def test_a_tensor_keeps_its_gradient():
    schema, _ = CovariateSchema.learn([[1, 2], [3, 4]], 2)
    assert schema.read(torch.ones(1, 2, requires_grad=True), 1).requires_grad


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (TABLE[:2], "3 paths but 2 rows of covariates"),
        (TABLE[[]], "no column"),
        (np.ones((3, 2, 2)), r"shape \(3, k\)"),
        ("strain", r"shape \(3, k\)"),
        ({"strain": "A"}, "one value for each path"),
        (TABLE.assign(dose=[1, np.inf, 2]), "'dose' of path 1 is infinite"),
        (TABLE.assign(dose=[1, "n/a", 2]), "numbers or categories"),
        (np.array([["A", 0.5]] * 3), "numbers or categories"),
        (TABLE.assign(day=pd.date_range("2020", periods=3)), "'day' holds dates"),
    ],
)
def test_bad_training_covariates(covariates, message):
    with pytest.raises(ValueError, match=message):
        CovariateSchema.learn(covariates, 3)


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (TABLE.assign(dose=[1, None, 2]), "'dose' of path 1 is missing"),
        (TABLE.assign(strain=["A", "B", None]), "'strain' of path 2 is missing"),
        (np.ma.masked_equal([1, 2, 3], 1), "of path 0 is missing"),
    ],
)
def test_a_missing_covariate_is_found(covariates, message):
    schema, values = CovariateSchema.learn(covariates, 3)
    with pytest.raises(ValueError, match=message):
        schema.check_known(values, NO_IDS)


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (TABLE.assign(strain=["A", "a", "B"]), r"of path 1 is 'a', which is not one of \['A', 'B'\]"),
        (TABLE.assign(dose=list("xyz")), "'dose' is not made of real numbers"),
        (TABLE.rename(columns={"dose": "Dose"}), "expected each of"),
        ([1, 2, 3], "1 covariates, but the training paths had 2"),
        (None, r"trained with covariates \['strain', 'dose'\]"),
    ],
)
def test_bad_later_covariates(covariates, message):
    with pytest.raises(ValueError, match=message):
        Schema.learn(PATHS, covariates=TABLE)[0].read(PATHS, covariates=covariates)


def test_covariates_for_a_model_that_has_none():
    with pytest.raises(ValueError, match="trained without covariates"):
        Schema.learn(PATHS)[0].read(PATHS, covariates=TABLE)
