"""Simulated series, and estimators cut down to a few views so that a fit takes a fraction of a second."""

import numpy as np

from gpsig import SignatureGPClassifier, SignatureGPRegressor

QUICK = {"views": ["outline", "running energy"], "steps": 0, "random_state": 0}


def classifier(**options):
    return SignatureGPClassifier(**QUICK | options)


def regressor(**options):
    return SignatureGPRegressor(**QUICK | options)


def through_inducing(monkeypatch, most_exact, inducing):
    """Make more paths than `most_exact` go through so many inducing ones."""
    monkeypatch.setattr("gpsig.estimators.fitted.MOST_EXACT", most_exact)
    monkeypatch.setattr("gpsig.estimators.fitted.INDUCING", inducing)


def waves(count=30, length=12, channels=2, seed=0, noise=0.3):
    """Paths whose channel 0 makes one, two or three half turns, and that number less one. The rest are noise."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    paths = noise * rng.normal(size=(count, length, channels))
    paths[..., 0] += np.sin(np.pi * (labels[:, None] + 1) * np.linspace(0, 1, length))
    return paths, labels


def ramps(count=40, length=10, seed=0, noise=0.1):
    """Random walks in one channel, and their net change plus noise."""
    rng = np.random.default_rng(seed)
    paths = rng.normal(size=(count, length)).cumsum(1) / length**0.5
    return paths, paths[:, -1] - paths[:, 0] + noise * rng.normal(size=count)


def tones(count, length):
    """Noisy sines of random phase, and their pitch in radians a step."""
    rng = np.random.default_rng(0)
    pitch = rng.uniform(0.3, 0.9, count)
    phases = pitch[:, None] * np.arange(length) + rng.uniform(0, 2 * np.pi, (count, 1))
    return np.sin(phases) + 0.3 * rng.normal(size=phases.shape), pitch


def coverage(model, paths, targets):
    """The share of each output's targets that lie inside a regressor's 90 % intervals."""
    mean, std = model.predict(paths, return_std=True)
    return np.mean(np.abs(mean - targets) < 1.645 * std, axis=0)
