"""A prediction at every step, from the path so far."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter
from torch.testing import assert_close

from gpsig.models import RunningPathGP
from tests.support.folders import STORED
from tests.support.stored_models import running_sample

rng = np.random.default_rng(0)
WALKS = rng.normal(size=(400, 10)).cumsum(1)
FEW = {"views": ["totals", "ending"], "prefixes": 300}


def test_a_walks_end_is_its_latest_value_and_the_variance_is_that_of_the_steps_to_come():
    assays = WALKS[:, -1] + np.random.default_rng(1).normal(size=400)
    model = RunningPathGP(WALKS[:150], assays[:150], **FEW | {"prefixes": 600}).fit(verbose=False)
    mean, variance = (each.numpy() for each in model.predict(WALKS[150:]))
    assert np.sqrt(np.mean((mean - WALKS[150:]) ** 2)) < 0.4
    assert np.median(variance, axis=0)[[0, 4, 9]] == pytest.approx([10, 6, 1], rel=0.35)
    inside = np.mean(abs(mean - assays[150:, None]) < 1.645 * variance**0.5, axis=0)
    assert inside.mean() == pytest.approx(0.9, abs=0.03) and inside.min() > 0.84
    assert (model.predict(WALKS[150:], observation_noise=False)[1][:, 0].median() < 1).item()


def test_a_tanks_level_from_thirty_runs_in_which_it_was_seldom_read():
    inflows = rng.uniform(size=(50, 30))
    levels = lfilter([1], [1, -0.8], inflows)
    read = np.where(rng.random((30, 30)) < 0.3, levels[:30], np.nan)
    mean, _ = RunningPathGP(inflows[:30], read).fit(verbose=False).predict(inflows[30:])
    assert np.sqrt(np.mean((mean.numpy() - levels[30:]) ** 2)) < 0.1 * levels.std()


@pytest.mark.parametrize("timed", [False, True])
def test_no_later_point_shows_through_even_a_gap(timed):
    paths = rng.normal(size=(21, 8, 2)).cumsum(1)
    paths[:, 1:][rng.random((21, 7, 2)) < 0.2] = np.nan
    paths[20, :, 0] = [1, 2, 3, 3, 3, 0, 4, 1]
    paths[20, :, 1] = [np.nan, np.nan, 1, np.nan, np.nan, np.nan, 9, 2]
    times = rng.uniform(0.5, 2, (21, 8)).cumsum(1) if timed else None
    doses = rng.normal(size=21)

    def beside(which, length=8):
        return {"covariates": doses[which], "times": None if times is None else times[which, :length]}

    model = RunningPathGP(paths[:20], doses[:20], prefixes=60, **beside(slice(20)))
    last = slice(20, 21)
    whole = [*model.predict(paths[last], **beside(last)), model.novelty(paths[last], **beside(last))]
    for length in 1, 3, 5, 6:
        so_far = (paths[last, :length], beside(last, length))
        own = [*model.predict(so_far[0], **so_far[1]), model.novelty(so_far[0], **so_far[1])]
        assert_close(own, [each[:, :length] for each in whole])
        assert_close(model.predict(so_far[0], start=-1, **so_far[1])[0], own[0][:, -1:])


def test_targets_at_each_point_in_any_container():
    lengths = [4, 6, 5, 6]
    paths = [walk[:length] for walk, length in zip(WALKS, lengths, strict=False)]
    as_list = [2 * path for path in paths]
    padded = np.array([np.pad(each, (0, 7 - len(each)), constant_values=np.nan) for each in as_list])
    table = pd.concat(
        {name: pd.DataFrame({"x": path, "y": 2 * path}) for name, path in zip("abcd", paths, strict=True)}
    )
    expected = RunningPathGP(paths, as_list, **FEW).predict(paths)
    assert expected[0].isnan().sum(1).tolist() == [2, 0, 1, 0]
    for given in (paths, padded), (paths, torch.tensor(padded)), (table[["x"]], table["y"].loc[list("dbca")]):
        assert_close(RunningPathGP(*given, **FEW).predict(paths), expected, equal_nan=True)


def test_novelty_is_calibrated_at_each_step_and_names_a_sensor_once_it_dies():
    paths = np.stack([WALKS, WALKS + rng.normal(0, 0.1, WALKS.shape)], -1)
    model = RunningPathGP(paths[:100], paths[:100, -1, 0], **FEW)
    assert (model.novelty(paths[100:]) < 0.05).double().mean().item() == pytest.approx(0.05, abs=0.03)
    dead = paths[100:140].copy()
    dead[:, 5:, 1] = np.nan
    values = model.novelty(dead, by_channel=True)
    assert_close(values[:, :5].amin(2), model.novelty(paths[100:140])[:, :5])
    assert (values[:, 7:, 1] < 0.05).all() and (values[:, 7:].argmin(2) == 1).double().mean() > 0.9
    assert model.novelty([np.r_[paths[100], paths[100, ::-1], paths[100]]], start=-1).item() < 0.05  # far too long


def test_groups_are_held_out_whole():
    subjects = np.arange(8).repeat(5)
    paths = rng.normal(size=(8, 1))[subjects] + rng.normal(0, 0.01, (40, 6))
    outcomes = rng.normal(size=8)[subjects]
    model = RunningPathGP(paths, outcomes, groups=subjects, **FEW).fit(verbose=False)
    assert model.predict(rng.normal(size=(20, 1)).repeat(6, 1))[1].median() > 0.5 * outcomes.var()


def test_a_saved_model_and_the_stored_sample_predict_as_they_did(tmp_path):
    model, new = running_sample()
    model.save(tmp_path / "model.pt")
    loaded = RunningPathGP.load(tmp_path / "model.pt")
    assert_close(loaded.predict(**new), model.predict(**new))
    assert_close(loaded.novelty(**new), model.novelty(**new))
    expected = torch.load(STORED / "running_model_v1.predictions.pt")
    assert_close(RunningPathGP.load(STORED / "running_model_v1.pt").predict(**new), expected)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: RunningPathGP(WALKS[:5], WALKS[:5, :3]), "Path 0 has 10 points, and 3 targets"),
        (lambda: RunningPathGP(WALKS[:5, :3], WALKS[:5]), "Path 0 has 3 points, and 10 targets"),
        (lambda: RunningPathGP(WALKS[:5], WALKS[:4]), "5 paths but 4"),
        (lambda: RunningPathGP(WALKS[:5], np.ones((5, 10, 2))), "Make a model for each"),
        (lambda: RunningPathGP(WALKS[:5], np.full((5, 10), np.nan)), "not all missing"),
        (lambda: RunningPathGP(WALKS[:2], [1, 2]), "at least three"),
        (lambda: RunningPathGP(WALKS[:5], range(5), views=["path"]), "use until"),
        (lambda: RunningPathGP(WALKS[:5], range(5), **FEW).predict(WALKS[:1], start=10), "only 10 points"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
