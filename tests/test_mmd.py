import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel

from gpsig import FractionalBrownianKernel, mmd, mmd_test, signature_gram, signature_kernel
from gpsig.data.paths import RaggedPaths
from gpsig.processes import sample


def motion(hurst, count, seed, length=24):
    return sample(FractionalBrownianKernel(hurst), np.linspace(0, 1, length), n_samples=count, seed=seed)


def test_matches_every_split_counted_one_by_one():
    paths, lift = np.random.default_rng(0).normal(size=(7, 5, 2)), RBFKernel()
    paths[:3] *= 0.3
    gram = signature_gram(paths, static_kernel=lift, order=2, normalize=True)

    def squared_mmd(x):
        y = sorted(set(range(7)) - set(x))
        within = (np.mean([gram[pair] for pair in itertools.combinations(side, 2)]) for side in (x, y))
        return sum(within) - 2 * gram[np.ix_(x, y)].mean()

    splits = np.array([squared_mmd(x) for x in itertools.combinations(range(7), 3)])
    statistic, p_value = mmd_test(paths[:3], paths[3:], static_kernel=lift, augment=False, permutations=50_000)
    assert statistic == pytest.approx(splits[0], abs=1e-12)
    assert p_value == pytest.approx(np.mean(splits >= splits[0]), abs=0.006)


def test_holds_its_level():
    trials = motion(0.3, 300 * 16, 0, length=10).reshape(300, 16, 10)
    p_values = np.array([mmd_test(x[:6], x[6:], permutations=99, seed=i).p_value for i, x in enumerate(trials)])
    assert 0.02 <= np.mean(p_values <= 0.05) <= 0.08 and abs(p_values.mean() - 0.5) < 0.05


def test_tells_rough_from_brownian_with_one_gram(solved):
    assert mmd_test(motion(0.3, 20, 0), motion(0.5, 20, 1)).p_value == 0.001
    assert sum(tile.pairs for tile in solved if not tile.traced) <= 40 * 41 / 2


def test_sees_correlation_between_channels():
    x, y = (motion(0.5, 40, seed).reshape(20, 2, -1).mT for seed in (0, 1))
    assert mmd_test(x, y).p_value > 0.05
    assert mmd_test(x, y @ np.array([[1, 0.6], [0, 0.8]])).p_value < 0.01


def test_identical_paths_give_no_evidence():
    assert mmd_test(np.ones((5, 8)), np.ones((4, 8))) == pytest.approx((0, 1))
    assert mmd_test(*np.tile(motion(0.5, 1, 0), (2, 6, 1))).p_value == 1


def test_single_points_are_refused():
    with pytest.raises(ValueError, match="In x: Every path has one point"):
        mmd_test(np.zeros((5, 1)), np.ones((5, 4)))


def test_some_paths_may_have_one_point():
    x, y = [*motion(0.5, 6, 0), [0.5]], [[1.0], *motion(0.5, 6, 1, length=30)]
    assert mmd_test(x, y).statistic == pytest.approx(mmd_test(y, x).statistic, abs=1e-12)


def test_units_containers_and_padding_change_nothing():
    paths = [path[: 12 + i % 7] for i, path in enumerate(motion(0.4, 24, 0).reshape(12, 2, -1).mT)]
    expected = mmd_test(paths[:5], paths[5:])
    padded = np.stack([np.pad(path, ((0, 30 - len(path)), (0, 0)), constant_values=np.nan) for path in paths])
    assert mmd_test(torch.tensor(padded[:5]), paths[5:]) == pytest.approx(expected)
    frames = [
        pd.DataFrame({"a": 1e3 * p[:, 0] + 1e6, "b": 1e-4 * p[:, 1], "t": 60.0 * np.arange(len(p))}) for p in paths
    ]
    reordered = [frame[["t", "b", "a"]] for frame in frames[5:]]
    assert mmd_test(frames[:5], reordered, times="t") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.ones((1, 5)), {}, "y has one path"),
        (np.ones((3, 5, 2)), {}, "In y: These paths have 2 channels, but were expected to have 1"),
        (np.ones((5, 1)), {}, "In y: Shape .* looks like a single path"),
        ([[1], [2]], {}, "In y: Every path has one point"),
        (np.ones((3, 4)), {"times": range(5)}, "In y: "),
        (np.full((3, 5), np.inf), {}, "In y: Path 0 is infinite"),
        (np.ones((3, 5)), {"permutations": 0}, "permutations must be an integer of at least 1, got 0"),
    ],
)
def test_refusals(y, options, message):
    with pytest.raises(ValueError, match=message):
        mmd_test(np.ones((3, 5)), y, **options)


@pytest.fixture
def kernels_used(monkeypatch):
    """The pooled paths and the lift of each test that is run."""
    used, gram = [], mmd.blocks.gram

    def recording_gram(paths, others, settings):
        used.append((paths, settings.static_kernel))
        return gram(paths, others, settings)

    monkeypatch.setattr(mmd.blocks, "gram", recording_gram)
    return used


@pytest.mark.parametrize("augment", [False, True])
def test_the_kernel_knows_neither_a_paths_set_nor_its_position(kernels_used, augment):
    rng = np.random.default_rng(0)
    paths = rng.choice([-1, 1], size=(60, 12, 2)).cumsum(1)  # all have one total variation
    permutation = rng.permutation(60)
    mmd_test(paths[:30], paths[30:], augment=augment)
    mmd_test(paths[permutation[:10]], paths[permutation[10:]], augment=augment)
    (first, first_lift), (second, second_lift) = kernels_used
    assert torch.equal(first.padded().points[permutation], second.padded().points)
    assert first_lift.outputscale == second_lift.outputscale


def test_the_default_lift_suits_the_typical_path(kernels_used):
    paths = motion(0.3, 40, 0)
    paths[:3] *= 5
    mmd_test(paths[:20], paths[20:])
    ((pooled, lift),) = kernels_used
    points = pooled.padded().points
    assert signature_kernel(points, points, lift, order=2).log().median().item() == pytest.approx(mmd.LOG_NORM, rel=0.3)


def test_augmented_channels_match_a_plain_computation(kernels_used):
    rng = np.random.default_rng(0)
    paths = [rng.normal(size=(length, 2)) for length in (5, 1, 9, 3)]
    mmd_test(paths[:2], paths[2:])

    def standardised(parts):
        pooled = np.concatenate(parts)
        return [(part - pooled.mean(0)) / pooled.std(0) / pooled.shape[1] ** 0.5 for part in parts]

    def running(rates):
        mean = np.concatenate(rates).mean(0)
        return standardised([np.vstack([0 * mean, rate - mean]).cumsum(0) for rate in rates])

    values = standardised(paths)
    steps = [np.diff(path, axis=0) for path in values]
    products = [step.prod(1, keepdims=True) for step in steps]
    groups = [
        standardised([np.arange(len(path))[:, None] for path in paths]),
        values,
        running([abs(step) for step in steps]),
        running([np.sign(product) * abs(product) ** 0.5 for product in products]),
    ]
    expected = np.hstack([np.concatenate(group) for group in groups])
    np.testing.assert_allclose(kernels_used[0][0].points, expected, atol=1e-12)


def test_one_long_path_does_not_pad_the_others(monkeypatch):
    sizes, padded = [], RaggedPaths.padded

    def recording_padded(paths, length=None):
        result = padded(paths, length)
        sizes.append(result.points.shape[:2].numel())
        return result

    monkeypatch.setattr(RaggedPaths, "padded", recording_padded)
    monkeypatch.setattr("gpsig.data.paths.FREE_PADDING", 0)
    monkeypatch.setattr("gpsig.kernels.blocks.FREE_PADDING", 0)
    mmd_test(motion(0.5, 30, 0, length=8), [*motion(0.5, 30, 1, length=8), motion(0.5, 1, 2, length=400)[0]])
    assert max(sizes) <= 2 * (60 * 8 + 400)


def test_wide_tables_are_matched_by_name_at_any_two_lengths():
    x, y = motion(0.5, 8, 0, length=6), motion(0.3, 8, 1, length=9)
    short, long = (pd.DataFrame(paths).add_prefix("step ") for paths in (x, y))
    assert mmd_test(short, long) == pytest.approx(mmd_test(x, y))
    assert mmd_test(long, short.iloc[:, ::-1]) == pytest.approx(mmd_test(y, x))
    with pytest.raises(ValueError, match="In y: This table has the columns"):
        mmd_test(short, long.add_prefix("other "))


def test_dates_are_not_compared_with_plain_numbers():
    numbered = [pd.DataFrame({"t": range(6), "a": path}) for path in motion(0.5, 4, 0, length=6)]
    dated = [frame.assign(t=pd.date_range("2024-01-01", periods=6)) for frame in numbered]
    with pytest.raises(ValueError, match="In y: These times are dates"):
        mmd_test(numbered, dated, times="t")
