import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from gpsig.data.packing import pack, pad_rows, unpack
from gpsig.data.paths import pad_paths
from gpsig.data.reading import read_paths

nan = np.nan
CLEAN = np.arange(24.0).reshape(2, 4, 3) ** 2


def frames(array, **options):
    return [pd.DataFrame(path, columns=list("abc"), **options) for path in array]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


HOLDERS = {
    "lists": lambda a: a.tolist(),
    "integers": lambda a: a.astype(np.uint16),
    "float32": lambda a: torch.tensor(a, dtype=torch.float32),
    "big-endian": lambda a: a.astype(">f8"),
    "reversed view": lambda a: a[:, ::-1].copy()[:, ::-1],
    "read-only": read_only,
    "generator": lambda a: (path for path in a),
    "tensors": lambda a: list(torch.tensor(a)),
    "objects": lambda a: a.astype(object),
    "frames": frames,
    "nullable": lambda a: [frame.astype("Int64") for frame in frames(a)],
    "object frames": lambda a: frames(a, dtype=object),
    "column order": lambda a: [frames(a)[0], frames(a)[1][["c", "a", "b"]]],
    "series of paths": lambda a: pd.Series(list(a), index=[7, 3]),
    "multi-index": lambda a: pd.concat(frames(a), keys=["z", "y"]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("holder", HOLDERS)
def test_every_container_gives_the_same_rows(holder):
    rows = pack(HOLDERS[holder](CLEAN))
    assert rows.dtype == torch.float64
    np.testing.assert_array_equal(rows, CLEAN.reshape(2, 12))
    np.testing.assert_array_equal(unpack(rows, 3), CLEAN)


@pytest.mark.parametrize("hold", [np.array, pd.DataFrame, list, lambda a: [pd.Series(row) for row in a]])
def test_one_channel_needs_no_channel_axis(hold):
    np.testing.assert_array_equal(pack(hold(CLEAN[..., 0])), CLEAN[..., 0])


def test_padding_repeats_the_last_point_and_stops_the_clock():
    expected = [[0, 1, 2, 5, 2, 5, 2, 5], [0, 7, 1, 8, 3, 9, 3, 9]]
    assert pack([[1, 5], [7, 8, 9]], times=[[0, 2], [0, 1, 3]], length=4).tolist() == expected
    for last in (nan, 1, 4):
        times = np.array([[0, 2, last], [0, 1, 3]])
        assert pack(np.array([[1, 5, nan], [7, 8, 9]]), times=times, length=4).tolist() == expected
    assert read_paths([[1, 5, nan, nan], [7, 7, 7]]).paths.lengths.tolist() == [2, 3]
    assert pack([[1, 5, nan, nan]], length=2).tolist() == [[1, 5]]


@pytest.mark.parametrize("timed", [False, True])
def test_gaps_match_numpy_interpolation(timed):
    rng = np.random.default_rng(0)
    paths = [rng.normal(size=(length, 3)) for length in (9, 14, 20)]
    times = [np.cumsum(rng.uniform(0.1, 2, len(path))) if timed else np.arange(len(path)) for path in paths]
    for path in paths:
        path[:, 1:][rng.random((len(path), 2)) < 0.4] = nan
        path[3] = path[0, 1] = path[-1, 2] = nan
    filled = read_paths(paths, times if timed else None).paths.padded().points[..., -3:]
    for path, time, result in zip(paths, times, filled, strict=True):
        clock = np.pad(time, (0, 20 - len(time)), mode="edge")
        for channel, got in zip(path.T, result.T, strict=True):
            seen = ~np.isnan(channel)
            np.testing.assert_allclose(got, np.interp(clock, time[seen], channel[seen]), atol=1e-14)
        assert np.isnan(path[3]).all()


@pytest.mark.parametrize(
    "path",
    [
        [1, None, 3],
        np.ma.masked_equal([1, 9, 3], 9),
        pd.Series([1, None, 3], dtype="Int64"),
        pd.Series([1, pd.NA, 3], dtype=object),
        pd.DataFrame({"a": pd.array([1, None, 3], dtype="Float32")}),
        pd.DataFrame({"a": [1, pd.NA, 3]}),
    ],
)
def test_every_mark_of_a_gap(path):
    assert pack([path]).tolist() == [[1, 2, 3]]


STAMPS = pd.to_datetime(["2024-03-31 00:59:00", "2024-03-31 01:00:00", "2024-03-31 01:02:00"])
ZONED = STAMPS.tz_localize("UTC").tz_convert("Europe/London")  # the clocks change between the first two


@pytest.mark.parametrize(
    "times",
    [STAMPS, STAMPS.to_numpy(), ZONED, pd.Series(ZONED), list(STAMPS), STAMPS.to_pydatetime(), STAMPS - STAMPS[0]],
)
def test_dates_become_seconds_since_the_start(times):
    expected = [[0, 0, 60, 1, 180, 3]]
    assert pack([[0, nan, 3]], times=times).tolist() == expected
    assert pack([[0, nan, 3]], times=[times]).tolist() == expected
    frame = pd.DataFrame({"x": [0, nan, 3], "when": times})
    assert pack([frame], times="when").tolist() == expected
    assert pack([frame.set_index("when")], times="when").tolist() == expected


def test_plain_dates_and_epoch_seconds():
    assert pack([[5, 6]], times=[datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)]).tolist() == [[0, 5, 86400, 6]]
    assert pack([[5, 6]], times=[1_700_000_000, 1_700_000_001]).tolist() == [[1.7e9, 5, 1.7e9 + 1, 6]]


def test_columns_fix_the_order_of_later_frames():
    names = read_paths(frames(CLEAN)).column_names
    later = read_paths([frame[["b", "c", "a"]] for frame in frames(CLEAN)], column_names=names)
    np.testing.assert_array_equal(later.paths.padded().points, CLEAN)


def test_gradients_pass_through_gaps_and_padding():
    short, long = (torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (2, 5))
    gap = torch.zeros(5, 2).index_put((torch.tensor([0, 2]), torch.tensor([1, 0])), torch.tensor(nan))
    assert torch.autograd.gradcheck(lambda a, b: pack([a, b + gap], length=6), (short, long))


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ([[1, 2], [1, np.inf]], {}, "Path 1 is infinite at point 1"),
        ([[1, 2], []], {}, "Path 1 is empty"),
        ([[1, 2], [nan, nan]], {}, "Path 1 is empty"),
        (np.zeros((2, 0, 3)), {}, "Path 0 is empty"),
        ([], {}, "no paths"),
        ([[[1, 2]], [[1, nan]]], {}, "Path 1 has no value in channel 1"),
        ([pd.DataFrame({"a": [1], "b": [None]})], {}, "Path 0 has no value in channel 'b'"),
        ([np.ones((3, 2)), np.ones((4, 3))], {}, "Path 1 has 3 channels, but path 0 has 2.$"),
        ([np.ones((3, 20)), np.ones((3, 30))], {}, "channels_first"),
        ([[1, 2], [1, 2]], {"times": [[0, 1], [1, 0]]}, "Path 1 has unsorted times"),
        ([[1, 2]], {"times": [[0, nan]]}, "Path 0 has a missing or infinite time"),
        ([[1, 2]], {"times": [[0, 1, 2]]}, "Path 0 has 2 points, but its times"),
        ([[1, 2]], {"times": [0, 1, 2]}, "Got 3 times"),
        ([[1, 2]], {"times": [[0, 1], [0, 1]]}, "times for 2 paths"),
        ([[1, 2]], {"times": "t"}, "no column or index called 't'"),
        ([[1], [1, 2, 3]], {"length": 2}, "Path 1 has 3 points, more than length=2"),
        (np.ones(4), {}, "single path in a list"),
        ([1.0, 2.0], {}, "single path in a list"),
        ([["1", "2"]], {}, "Path 0 is not .* real numbers"),
        ([[[1, 2], [3]]], {}, "Path 0 is not a rectangular"),
        (np.ones((2, 2), complex), {}, "real numbers"),
        ([pd.DataFrame({"id": ["1"], "x": [1]})], {}, "column 'id'"),
        ([pd.DataFrame({"t": STAMPS, "x": 1})], {}, "times='t'"),
        ([pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]})], {}, "Path 1 has the columns"),
    ],
)
def test_bad_input_names_the_path_and_the_cause(paths, options, message):
    with pytest.raises(ValueError, match=message):
        pack(paths, **options)


def test_padding_batches():
    paths = torch.randn(2, 3, 4, 2)
    expected = np.pad(paths, ((0, 0), (0, 0), (0, 2), (0, 0)), mode="edge")
    np.testing.assert_array_equal(pad_paths(paths, 6), expected)
    np.testing.assert_array_equal(pad_rows(paths.flatten(-2), 2, 12), expected.reshape(2, 3, 12))
    with pytest.raises(ValueError, match="Cannot pad"):
        pad_paths(paths, 3)
    with pytest.raises(ValueError, match="whole points"):
        unpack(paths.flatten(-2), 3)


def test_packing_does_not_import_pandas():
    code = "import sys, gpsig; gpsig.pack([[1, 2]], times=[0, 1]); sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.cuda
def test_tensors_stay_on_their_device():
    paths = [torch.tensor(path, device="cuda") for path in ([1.0, nan, 3.0], [4.0])]
    rows = pack(paths, times=[[0, 1, 2], [0]])
    assert rows.is_cuda and rows.tolist() == [[0, 1, 1, 2, 2, 3], [0, 4, 0, 4, 0, 4]]
