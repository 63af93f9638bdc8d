"""What the optimiser reports allows for noise, even when no plan has been repeated."""

import numpy as np
import pytest
import torch

from gpsig.bo import Optimizer, PathSpace

SPACE = PathSpace([(0, 1)], steps=12)


def response(paths):
    return np.sin(3 * paths[:, :6, 0].mean(1)) + paths[:, 6:, 0].mean(1) ** 2


@pytest.mark.parametrize("noise", [0.1, 0.3])
def test_intervals_at_tried_plans_hold_new_measurements(noise):
    covered = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        paths = SPACE.sample(40, seed=seed)
        truth = response(paths)
        measured, *repeats = rng.normal(truth, noise * truth.std(), (50, 40))
        optimizer = Optimizer(SPACE)
        optimizer.tell(paths, measured)
        _, low, high = optimizer.predict(paths, level=0.9, observation_noise=True)
        covered.append((low < repeats) & (repeats < high))
    assert 0.8 < np.mean(covered) < 0.97


def test_without_noise_they_are_narrow():
    paths = SPACE.sample(40)
    optimizer = Optimizer(SPACE)
    optimizer.tell(paths, response(paths))
    _, low, high = optimizer.predict(paths, observation_noise=True)
    assert np.median(high - low) < 0.2 * response(paths).std()


@pytest.mark.filterwarnings("error:This batch")
def test_a_running_batch_keeps_a_margin_or_is_said_to_be_lost():
    paths = SPACE.sample(30)
    used = paths.mean((1, 2))
    optimizer = Optimizer(SPACE, objectives="gain", constraints={"waste": (None, 0.4)})
    optimizer.tell(paths, {"gain": used, "waste": np.random.default_rng(0).normal(used, 0.03)})
    plan = optimizer.ask(prefix=[0.4] * 6)
    assert optimizer.predict(plan)["waste"].median < 0.39 and plan.mean() == pytest.approx(0.4, abs=0.03)
    with pytest.warns(UserWarning, match="This batch will probably break a limit") as caught:
        optimizer.ask(prefix=[1] * 9, replaces=[])
    assert caught[0].filename == __file__


def test_a_running_batch_gets_a_plan_even_if_the_model_cannot_be_fitted(monkeypatch):
    def fail(*_):
        raise torch.linalg.LinAlgError("not positive definite")

    paths = SPACE.sample(12)
    optimizer = Optimizer(SPACE, objectives="gain", constraints={"waste": (None, 0.6)})
    optimizer.tell(paths, {"gain": response(paths), "waste": paths.mean((1, 2))})
    monkeypatch.setattr("gpsig.bo.surrogate.Surrogate.fit", fail)
    with pytest.warns(UserWarning, match="The model failed"):
        plan = optimizer.ask(prefix=[0.4] * 6)
    assert SPACE.contains(plan) and (plan[:6] == 0.4).all()


def test_a_lucky_round_does_not_win_the_recommendation():
    rng = np.random.default_rng(0)
    paths = SPACE.sample(32)
    rounds = np.arange(32) // 8
    measured = response(paths) + np.array([0, 0, 0, 0.6])[rounds] + rng.normal(0, 0.01, 32)
    optimizer = Optimizer(SPACE, objectives="y")
    optimizer.tell(paths, {"y": measured, "round": [f"week {each}" for each in rounds]})
    best = optimizer.recommend()[None]
    assert response(optimizer.best_path[None]) < response(best) == response(paths).max()
    _, low, high = optimizer.predict(best, level=0.9)["y"]
    assert low < response(best) + 0.15 < high  # which is the mean over the rounds


def limited(confidence, count=24):
    """Gain and waste both rise with the feed, so the best plan is at the limit."""
    rng = np.random.default_rng(1)
    optimizer = Optimizer(SPACE, objectives="gain", constraints={"waste": (None, 0.5)}, confidence=confidence)
    paths = SPACE.sample(count)
    optimizer.tell(paths, {name: rng.normal(paths.mean((1, 2)), 0.04) for name in ("gain", "waste")})
    return optimizer


@pytest.mark.parametrize("confidence", [0.6, 0.97])
def test_every_plan_has_the_confidence_that_is_asked(confidence):
    optimizer = limited(confidence)
    plans = [*optimizer.ask(3), optimizer.recommend()]
    highs = optimizer.predict(plans, level=2 * confidence - 1)["waste"].high
    assert (highs < 0.5 + 1e-9).all() and (highs[:3] > 0.47).all()


def test_no_plan_is_recommended_that_is_not_safe_enough():
    optimizer = Optimizer(SPACE, objectives="gain", constraints={"waste": (None, 0.5)}, confidence=0.99)
    optimizer.tell(SPACE.sample(12), {"gain": np.arange(12), "waste": [0.4, 0.7, 0.6] * 4})
    with pytest.raises(ValueError, match=r"chance of 0.99.* lower"):
        optimizer.recommend()
    with pytest.warns(UserWarning, match="No plan is so safe"):
        optimizer.ask()
