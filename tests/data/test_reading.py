"""Tables and times that could be misread."""

import datetime as dt
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xarray as xr
from scipy.sparse import csr_array

from gpsig import pack
from gpsig.data.schema import Schema
from gpsig.models import ExactPathGP
from gpsig.models.inputs.row_format import RowFormat

DAY = 86_400
MONTHS = pd.period_range("2020-01", periods=3, freq="M")
DATES = [dt.date(2020, month, 1) for month in (1, 2, 3)]
# The wall clock goes back an hour between the second and the third.
AUTUMN = [dt.datetime(2024, 10, 26, 23, 30, tzinfo=dt.UTC) + dt.timedelta(hours=hours) for hours in range(3)]
LOCAL = [moment.astimezone(ZoneInfo("Europe/Berlin")) for moment in AUTUMN]
WIDE = pd.DataFrame([[0, 1, 2], [3, 4, 5]], index=["p", "q"], columns=["t8", "t9", "t10"])


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        *[
            (months, [0, 31 * DAY, 60 * DAY])
            for months in (MONTHS, list(MONTHS), np.array(DATES, "M8[M]"), DATES, pl.Series(DATES), pa.array(DATES))
        ],
        *[
            (hours, [0, 3600, 7200])
            for hours in (
                *(LOCAL, [LOCAL[0], *AUTUMN[1:]], pd.Series(LOCAL), pl.Series(LOCAL), pd.Categorical(LOCAL)),
                *(pd.Series(LOCAL).convert_dtypes(dtype_backend="pyarrow"), [dt.time(hour) for hour in range(3)]),
                *([dt.timedelta(hours=hours) for hours in range(3)], [Decimal(3600 * hours) for hours in range(3)]),
            )
        ],
        (np.array(["1066-01-01", "1066-01-02", "1066-01-04"], "M8[s]"), [0, DAY, 3 * DAY]),
        (pd.Timestamp("2024") + pd.to_timedelta([0, 1, 3], unit="ns"), [0, 1e-9, 3e-9]),
    ],
)
def test_every_kind_of_time_in_every_place(times, seconds):
    expected = [[seconds[0], 1, seconds[1], 2, seconds[2], 3]] * 2
    table = pd.DataFrame({"x": [1, 2, 3], "t": times.to_pylist() if isinstance(times, pa.Array) else list(times)})
    long = pd.concat({"p": table, "q": table}, names=["id", None]).droplevel(1).set_index("t", append=True)
    for paths, given in [
        ([[1, 2, 3]] * 2, times),
        ([[1, 2, 3]] * 2, [times, times]),
        ([table, table], "t"),
        (long, "t"),
        (long.swaplevel().iloc[[0, 3, 1, 4, 2, 5]], "t"),
        (long["x"].unstack(), "t"),
    ]:
        assert pack(paths, times=given).tolist() == expected


@pytest.mark.parametrize("index", [MONTHS, DATES, pd.DatetimeIndex(LOCAL), pd.to_timedelta([1, 2, 3], unit="s")])
def test_newest_first_is_refused_wherever_the_times_are(index):
    series = pd.Series([1, 2, 3], index)
    for hold in (lambda s: [s], lambda s: [s.to_frame()], lambda s: s.to_frame().T, lambda s: pd.concat({"p": s})):
        assert pack(hold(series)).tolist() == [[1, 2, 3]]
        with pytest.raises(ValueError, match="unsorted times"):
            pack(hold(series[::-1]))


@pytest.mark.parametrize("steps", [[1, 2, 3], [0.5, 1.0, 7.0], pd.Index([1, 2.5, 3], dtype=object), DATES])
@pytest.mark.parametrize("order", [[2, 1, 0], [0, 2, 1]])
def test_steps_whose_labels_are_out_of_order_are_refused_with_cures_that_work(steps, order):
    table = pd.DataFrame([[10, 20, 30]], columns=steps).iloc[:, order]
    under_a_heading = pd.concat({"x": table}, axis=1)
    array = xr.DataArray(table.to_numpy()[..., None], {"t": table.columns}, ["id", "t", "channel"])
    for paths in table, under_a_heading, array:
        with pytest.raises(ValueError, match=r"unsorted times or numbers.*sort_index.*to_numpy"):
            pack(paths)
        assert pack(paths.to_numpy()).tolist() == table.to_numpy().tolist()
    for paths in table, under_a_heading:
        assert pack(paths.sort_index(axis=1)).tolist() == [[10, 20, 30]]


def test_a_time_level_of_text_needs_a_known_order():
    def table(times):
        return pd.Series([1, 2, 3], pd.MultiIndex.from_product([["p"], times]))

    stages = pd.Categorical(["start", "middle", "end"], ["start", "middle", "end"], ordered=True)
    for times in (["2020-09-30", "2020-10-01", "2020-10-02"], stages):
        assert pack(table(times)).tolist() == [[1, 2, 3]]
    with pytest.raises(ValueError, match=r"is text, such as '1/10/20'.*to_datetime.*swaplevel"):
        pack(table(["1/10/20", "2/10/20", "30/9/20"]))


def test_an_id_of_several_levels():
    table = pd.Series(range(4), pd.MultiIndex.from_product([["site"], ["p", "q"], [0, 5]], names=["site", "id", "t"]))
    assert pack(table, times="t").tolist() == [[0, 0, 5, 1], [0, 2, 5, 3]]
    with pytest.raises(ValueError, match="cannot tell which make the id"):
        pack(table)


def test_a_table_of_times_is_matched_by_id_and_by_step():
    times = pd.DataFrame([[9, 0, 5], [2, 0, 1]], index=["q", "p"], columns=["t10", "t8", "t9"])
    expected = [[0, 0, 1, 1, 2, 2], [0, 3, 5, 4, 9, 5]]
    assert pack(WIDE, times=times).tolist() == expected
    assert pack(WIDE, times=pd.Series({"q": [0, 5, 9], "p": [0, 1, 2]})).tolist() == expected
    assert pack(WIDE, times=pd.Series({"t10": 9, "t8": 0, "t9": 5}))[1].tolist() == expected[1]


def test_a_wide_tables_columns_are_matched_by_name():
    schema, _ = Schema.learn(WIDE)

    def first_path(table):
        return schema.read(table).paths.padded().points[0, :, 0].tolist()

    assert first_path(WIDE[sorted(WIDE)]) == first_path(pl.from_pandas(WIDE).select(sorted(WIDE))) == [0, 1, 2]
    assert first_path(WIDE[["t9", "t8"]]) == [0, 1]
    assert first_path(pd.DataFrame([[7, 8, 9, 10]])) == [7, 8, 9, 10]
    with pytest.raises(ValueError, match=r"lacks the columns \['t9'\]"):
        first_path(WIDE.drop(columns="t9"))
    with pytest.raises(ValueError, match=r"has the columns \['target'\]"):
        first_path(WIDE.assign(target=0))


def test_an_xarrays_time_is_found_on_any_axis():
    array = xr.DataArray([[[1, 2], [3, 4]]], {"c": ["u", "v"], "t": [0, 5]}, ["id", "c", "t"])
    for paths in (array, array.transpose("t", "id", "c"), array.to_dataset("c")):
        assert pack(paths, times="t").tolist() == [[0, 1, 3, 5, 2, 4]]


def test_masks_and_gradients_inside_a_list_are_kept():
    points = list(np.ma.masked_equal([[1, 1], [9, 2], [3, 3]], 9))
    assert pack([points]).tolist() == [[1, 1, 2, 2, 3, 3]]
    point = torch.ones(2, requires_grad=True)
    assert torch.autograd.grad(pack([[point, 2 * point]]).sum(), point)[0].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        (np.array([["1", 2]], dtype=object), {}, "text, such as '1'"),
        ([pd.Series(["1", "2"])], {}, "text, such as '1'"),
        ([pl.DataFrame({"x": [1], "unit": ["mm"]})], {}, "text, such as 'mm', in column 'unit'. Drop that column"),
        (WIDE.assign(site=pd.Categorical(["a", "b"])), {}, "in column 'site'.*set_index"),
        (pl.DataFrame({"id": [1, 1], "t": [0, 1], "x": [2, 3]}), {"times": "t"}, "partition_by"),
        (pd.DataFrame({"x": [np.ones(2), np.ones(3)]}), {}, "whole series in the cells"),
        (pd.concat({"u": WIDE, "v": WIDE}, axis=1), {}, r"table\.stack\(\)"),
        (pd.Series([1, 2], pd.MultiIndex.from_arrays([["p", None], [0, 1]])), {}, "Row 1 of this table has no id"),
        (np.array([[np.datetime64(1, "ns"), 2]], dtype=object), {}, "dates or durations"),
        (np.array([[np.complex64(1j), 2]], dtype=object), {}, "complex"),
        ([[1, 2]], {"times": np.ma.masked_equal([0, 9], 9)}, "missing or infinite time at point 1"),
        ([[1, 2]], {"times": [LOCAL[0], dt.datetime(2025, 1, 1)]}, "with and without a time zone"),
        ([[1, 2]], {"times": np.array([0, 1], "m8[M]")}, "whose lengths vary"),
        ([[1, 2]], {"length": 2.5}, "length must be an integer"),
    ],
)
def test_what_could_be_misread_is_refused(paths, options, message):
    with pytest.raises(ValueError, match=message):
        pack(paths, **options)


@pytest.mark.parametrize("paths", [csr_array(np.eye(2)), {"p": [1, 2]}, "paths.csv", 3])
def test_other_objects_are_not_paths(paths):
    with pytest.raises(TypeError, match="must be an array, a table or a list"):
        pack(paths)


NUMBERED = pd.DataFrame(np.arange(24.0).reshape(6, 4) ** 2)
SHUFFLED = NUMBERED.iloc[[3, 0, 5, 1, 4, 2]]


@pytest.mark.parametrize(
    ("paths", "targets"),
    [
        (NUMBERED, SHUFFLED[0]),
        (SHUFFLED, NUMBERED[0]),
        (SHUFFLED, NUMBERED[0].rename_axis("id")),
        (SHUFFLED.rename_axis("id"), NUMBERED[0]),
    ],
)
def test_row_numbers_in_two_orders_are_not_paired_unasked(paths, targets):
    ids = Schema.learn(paths)[1].ids
    with pytest.raises(ValueError, match=r"not in their order.*\.loc\[ids\].*to_numpy"):
        ids.align(targets, "targets")
    assert ids.align(targets.loc[paths.index], "targets").tolist() == paths[0].tolist()
    assert ids.align(targets.set_axis(range(10, 16)), "targets").tolist() == targets.tolist()


@pytest.mark.parametrize("name", [None, "id"])
def test_an_index_that_pandas_stored_is_no_point(name):
    table = pa.Table.from_pandas(SHUFFLED.rename(columns=str).rename_axis(name))
    assert pack(table).tolist() == SHUFFLED.to_numpy().tolist()
    if name is None:
        assert pack(pl.from_arrow(table)).tolist() == SHUFFLED.to_numpy().tolist()


@pytest.mark.parametrize(
    "form", [lambda a: a, lambda a: a.isel(channel=0, drop=True), lambda a: a.to_dataset("channel")]
)
def test_later_axes_are_matched_by_name(form):
    array = form(xr.DataArray(np.arange(50.0).reshape(5, 5, 2), {"channel": ["u", "v"]}, ["id", "step", "channel"]))
    schema, reading = Schema.learn(array)
    turned = array.transpose("step", "id", ...)
    for later in (turned, turned.rename(id="batch")):
        assert Schema.from_stored(schema.to_stored()).read(later).paths.points.equal(reading.paths.points)


def test_a_models_rows_are_made_from_what_an_estimator_has_read():
    values = np.random.default_rng(0).normal(size=(4, 5))
    times, doses = np.broadcast_to(np.arange(5.0), (4, 5)), np.arange(4.0)
    given = np.stack([doses[:, None] + 0 * values, values, times], axis=-1)
    schema, data = Schema.learn(given, time_channel=2, static_channels=[0], scikit_learn=True)
    assert Schema.from_stored(schema.to_stored()) == schema
    row_format, training = RowFormat.of(schema, data)
    assert RowFormat.from_stored(row_format.to_stored()) == row_format
    expected = ExactPathGP(values, doses, times=times, covariates=doses).train_inputs[0]
    assert training.rows().equal(expected)
    assert row_format.inputs(schema.read(given), torch.float64).rows().equal(expected)
    assert row_format.read(values, times, doses, torch.float64).rows().equal(expected)
