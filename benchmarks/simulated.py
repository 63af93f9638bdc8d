"""Simulated classification problems, each of which hides the class in another property of a series."""

import numpy as np
from scipy.signal import lfilter

COUNT = 240
LENGTH = 96
STEPS = np.arange(LENGTH)
CLASSES = np.arange(COUNT) % 3
KIND = CLASSES[:, None]


def noise(rng, *channels):
    return rng.normal(size=(COUNT, LENGTH, *channels))


def remembering(values, memory):
    return lfilter([1], [1, -memory], values, axis=1)


def tone(rng, pitch):
    return np.sin(pitch * STEPS + rng.uniform(0, 2 * np.pi, (COUNT, 1)))


def plateau_or_ramp(rng):
    start = rng.integers(12, 24, (COUNT, 1))
    progress = (STEPS - start) / rng.integers(24, 70, (COUNT, 1))
    event = np.choose(KIND, [1, progress, 1 - progress]) * ((progress >= 0) & (progress <= 1))
    return 2.2 * noise(rng) + rng.normal(6, 1, (COUNT, 1)) * event, CLASSES


def memory(rng):
    shocks = noise(rng)
    return np.choose(KIND, [remembering(shocks, strength) for strength in (0.3, 0.55, 0.75)]), CLASSES


def shape_anywhere(rng):
    offset = (STEPS - rng.integers(10, 85, (COUNT, 1))) / 3
    event = np.choose(KIND, [1, 1.6 * offset, -1]) * np.exp(-(offset**2) / 2)
    return 0.35 * noise(rng).cumsum(1) + 0.2 * noise(rng) + 2.2 * event, CLASSES


def order_of_events(rng):
    classes = np.arange(COUNT) % 4
    first = rng.integers(8, 60, (COUNT, 1))
    second = rng.integers(first + 14, 90)
    signs = 2 * np.stack([classes % 2, classes // 2])[..., None] - 1
    edges = [np.sign(STEPS - middle) * (abs(STEPS - middle) < 6) for middle in (first, second)]
    return noise(rng) + 2.2 * (signs * edges).sum(0), classes


def level(rng):
    return 0.075 * noise(rng).cumsum(1) + 0.5 * noise(rng) + KIND, CLASSES


def amplitude(rng):
    return remembering(noise(rng), 0.6) * 1.3**KIND, CLASSES


def fixed_timing(rng):
    event = np.sin(STEPS / 5 + 2 * KIND) * (abs(STEPS - 60) < 14)
    return noise(rng) + 0.9 * event + 2 * np.sin(STEPS / 9), CLASSES


def pitch_at_any_size(rng):
    return (tone(rng, 0.5 + 0.07 * KIND) + 0.8 * noise(rng)) * 10 ** rng.uniform(-3, 1, (COUNT, 1)), CLASSES


def size_across_decades(rng):
    decades = 2 * KIND + rng.normal(0, 0.6, (COUNT, 1))
    return remembering(noise(rng), 0.6) * 10 ** np.where(rng.random((COUNT, 1)) < 0.7, decades, decades + 6), CLASSES


def warped_time(rng):
    clock = (STEPS / LENGTH) ** rng.lognormal(0, 0.25, (COUNT, 1))
    bump = np.exp(-(((clock - 0.3 - 0.2 * KIND) / 0.05) ** 2))
    return np.sin(14 * clock) + 0.45 * bump + 0.25 * noise(rng), CLASSES


def one_channel_in_ten(rng):
    paths = 0.3 * noise(rng, 10).cumsum(1) + noise(rng, 10)
    paths[..., 3] += tone(rng, 0.6 + 0.25 * KIND)
    return paths, CLASSES


def leading_channel(rng):
    source = remembering(noise(rng), 0.8)
    follower = np.choose(KIND, [np.roll(source, lag, axis=1) for lag in (-2, 0, 2)])
    return np.stack([source, follower], axis=2) + 1.2 * noise(rng, 2), CLASSES


def next_value(rng):
    series = remembering(noise(rng), 0.95)
    return series[:, :-1], series[:, -1].argsort().argsort() * 3 // COUNT


PROBLEMS = [
    *(plateau_or_ramp, memory, shape_anywhere, order_of_events, level, amplitude, fixed_timing),
    *(pitch_at_any_size, size_across_decades, warped_time, one_channel_in_ten, leading_channel, next_value),
]
