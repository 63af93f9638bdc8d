"""The optimizer's file, and the trials of a run whose file cannot be written."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from gpsig.bo import Optimizer, PathSpace, maximize
from tests.support.folders import STORED

SPACE = PathSpace([(0, 1)], 4)


def fill_the_disk(monkeypatch, folder):
    """From now on, no file in `folder` can be completed."""
    replace = os.replace

    def replace_elsewhere(draft, file):
        if folder in file.parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(draft, file)

    monkeypatch.setattr("pathlib.Path.replace", replace_elsewhere)


def test_a_version_1_file_that_leaves_limits_out():
    optimizer = Optimizer.load(STORED / "optimizer_v1.pt")
    assert repr(optimizer.space) == "PathSpace(bounds=[[0.0, 2.0]], steps=4, duration=8.0, total=[6.0], end=[0.0])"
    assert_array_equal(optimizer.values, [1.5, np.nan, 2.5])
    assert optimizer.seed == 7 and optimizer.pending.shape == (1, 4, 1) and optimizer.best_value == 2.5


@pytest.mark.parametrize(("name", "version"), [("optimizer_v1_full.pt", 1), ("optimizer_v2.pt", 2)])
def test_each_version_opens_whole(name, version):
    assert torch.load(STORED / name, weights_only=True)["version"] == version
    optimizer = Optimizer.load(STORED / name)
    limits = {"total": [9, None], "min_total": [1, None], "rate": [None, 10], "start": [None, 295], "end": [0, None]}
    assert optimizer.space.arguments() == {"bounds": [[0, 2], [290, 320]], "steps": 3, "duration": 6, **limits}
    assert (optimizer.seed, optimizer.first_trials) == (5, 4)
    assert_array_equal(optimizer.values, [1.5, np.nan, 2.5, 0.5, 9])
    assert optimizer.best_value == 2.5  # the last trial is outside the space

    # Six paths were asked for: four were told, the fifth was cancelled, and the sixth is pending.
    sequence = optimizer.space.sample(8, seed=5)
    assert_allclose(optimizer.paths, [*sequence[:4], [[3, 300]] * 3])
    assert_allclose(optimizer.pending, sequence[5:6])
    optimizer.first_trials = 10
    assert_allclose(optimizer.ask(), sequence[7])


def test_version_2_keeps_the_columns_names():
    optimizer = Optimizer.load(STORED / "optimizer_v2.pt")
    optimizer.tell(pd.DataFrame({"heat": [295, 300, 305], "feed": [1, 1, 0]}), 4)
    assert optimizer.best_path.tolist() == [[1, 295], [1, 300], [0, 305]]


def test_version_2_keeps_a_campaigns_limits_settings_and_outcomes():
    optimizer = Optimizer.load(STORED / "optimizer_v2_campaign.pt")
    limits = {"shared_total": {(0, 1): 12}, "monotone": [None, "up"], "resolution": [1, None]}
    settings = {"strain": ["A", "B"], "dose": (0, 1), "fan": range(0, 6, 2)}
    space = PathSpace([(0, [2, 4, 6]), (0, 5)], 3, settings=settings, **limits)
    assert optimizer.space.arguments() == space.arguments()
    assert (optimizer.objectives, optimizer.constraints) == (["titre", "speed"], {"impurity": (None, 0.35)})
    assert_array_equal(optimizer.values, [[1, 2], [2, 1], [np.nan, np.nan]])
    plans = space.sample(4, seed=2)
    (best,) = optimizer.pareto
    assert (best.settings, best.outcomes) == (plans[0].settings, {"titre": 1, "speed": 2, "impurity": 0.25})
    assert [plan.settings for plan in optimizer.pending] == [plans[3].settings]


def test_version_3_opens_whole_and_has_todays_keys(tmp_path):
    optimizer = Optimizer.load(STORED / "optimizer_v3.pt")
    table = optimizer.to_frame()
    assert table.index.tolist() == [0, 2, 3, 4] and table["round"].tolist() == ["May", 0, 1, 1]
    assert table["status"].tolist() == ["done", "failed", "cancelled", "pending"]
    assert table.loc[0, ["batch", "cost", "pH"]].tolist() == ["B1", 2.5, 7.1]
    assert (optimizer.objectives, optimizer.confidence) == ({"cost": "min", "pH": 7.0}, 0.95)
    assert (optimizer.space.changes, optimizer.space.settings) == (1, {"k": (1e-3, 1, "log")})
    optimizer.save(tmp_path / "run.pt")
    stored, written = (torch.load(file) for file in (STORED / "optimizer_v3.pt", tmp_path / "run.pt"))
    assert repr(written) == repr(stored)


def test_a_damaged_file_is_refused_and_never_overwritten(tmp_path):
    file = tmp_path / "run.pt"
    values = maximize(np.sum, SPACE, 3, checkpoint=file, verbose=False).values
    flipped = bytearray(file.read_bytes())
    flipped[flipped.index(values.tobytes())] ^= 1
    for damaged in (flipped, file.read_bytes()[:-100], b""):
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            maximize(np.sum, SPACE, 4, checkpoint=file, verbose=False)
        assert file.read_bytes() == damaged


def test_a_checkpoint_in_the_home_folder_is_resumed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    maximize(lambda _: 1, SPACE, 2, checkpoint="~/run.pt", verbose=False)
    maximize(lambda _: 2, SPACE, 3, checkpoint="~/run.pt", verbose=False)
    assert_array_equal(Optimizer.load(tmp_path / "run.pt").values, [1, 1, 2])


def test_an_objective_may_change_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "simulator").mkdir()
    maximize(lambda _: os.chdir(tmp_path / "simulator"), SPACE, 2, checkpoint="run.pt", verbose=False)
    assert len(Optimizer.load(tmp_path / "run.pt").values) == 2


@pytest.mark.parametrize(
    ("space", "message"),
    [(PathSpace([(0, 1)], 5), "steps=4, but this one has steps=5"), (PathSpace([(0, 1)], 4, rate=0.5), "rate=None")],
)
def test_a_checkpoint_of_another_space_names_the_difference(space, message, tmp_path):
    Optimizer(SPACE).save(tmp_path / "run.pt")
    with pytest.raises(ValueError, match=message):
        maximize(np.sum, space, checkpoint=tmp_path / "run.pt")


@pytest.mark.parametrize("temporary_folder_is_full", [False, True])
def test_a_failed_write_loses_neither_the_old_file_nor_the_trials(temporary_folder_is_full, tmp_path, monkeypatch):
    file = tmp_path / "campaign" / "run.pt"
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    calls = []

    def objective(path):
        calls.append(path)
        if len(calls) == 3:
            fill_the_disk(monkeypatch, tmp_path if temporary_folder_is_full else file.parent)
        return len(calls)

    with pytest.raises(OSError, match="No space left") as caught:
        maximize(objective, SPACE, 5, checkpoint=file, verbose=False)
    assert_array_equal(caught.value.optimizer.values, [1, 2, 3])
    assert_array_equal(Optimizer.load(file).values, [1, 2])
    assert list(file.parent.iterdir()) == [file]
    (note,) = caught.value.__notes__
    if temporary_folder_is_full:
        assert "Call its `save` elsewhere" in note and not list(temporary.iterdir())
    else:
        (rescued,) = temporary.glob("*/trials.pt")
        assert repr(str(rescued)) in note
        assert_array_equal(Optimizer.load(rescued).values, [1, 2, 3])


def test_a_second_writer_is_refused_and_keeps_its_trials(tmp_path):
    file = tmp_path / "run.pt"
    first = Optimizer(SPACE)
    first.save(file)
    second = Optimizer.load(file)
    first.tell(np.zeros(4), 1)
    first.save(file)
    second.tell(np.ones(4), 2)
    with pytest.raises(FileExistsError, match="Another writer"):
        second.save(file)
    merged = Optimizer.load(file)
    merged.tell(second.to_frame().reset_index(drop=True))
    merged.save(file)
    assert_array_equal(Optimizer.load(file).values, [1, 2])
    assert list(tmp_path.iterdir()) == [file]


def test_writers_at_the_same_moment_lose_no_trial(tmp_path):
    file = tmp_path / "run.pt"
    Optimizer(SPACE).save(file)

    def add(value):
        while True:
            optimizer = Optimizer.load(file)
            optimizer.tell(np.zeros(4), value)
            with suppress(FileExistsError):
                return optimizer.save(file)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(8)))
    assert sorted(Optimizer.load(file).values) == list(range(8))


def test_a_new_campaign_erases_no_old_one(tmp_path):
    maximize(np.sum, SPACE, 2, checkpoint=tmp_path / "run.pt", verbose=False)
    with pytest.raises(FileExistsError, match="2 trials or results"):
        Optimizer(SPACE).save(tmp_path / "run.pt")
    assert len(Optimizer.load(tmp_path / "run.pt").values) == 2


def test_a_writer_that_is_killed_does_not_block_the_file(tmp_path):
    file = tmp_path / "run.pt"
    lock = "import filelock, os, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); os._exit(1)"
    subprocess.run([sys.executable, "-c", lock, tmp_path / ".run.pt.lock"], check=False)
    assert len(list(tmp_path.iterdir())) == 1
    Optimizer(SPACE).save(file)
    assert list(tmp_path.iterdir()) == [file]
