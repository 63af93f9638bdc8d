from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import LinearConstraint, linprog, milp

from gpsig.bo import Optimizer, PathSpace
from gpsig.bo.domain import Domain, Grid, nearby_paths
from gpsig.bo.search import Scores, best_row


def random_limits(rng):
    low = rng.choice([0, -3, 300])
    width, steps, duration = 10 ** rng.uniform(-2, 2), int(rng.integers(2, 12)), 10 ** rng.uniform(-1, 1)
    level = low + width * rng.random(4)
    limits = {"total": level[0] * duration, "min_total": (level[1] - width / 3) * duration}
    limits |= {"start": level[2], "end": level[3], "rate": 3 * rng.random() * width / duration}
    chosen = {name: limit for name, limit in limits.items() if rng.random() < 0.6}
    return {"bounds": [(low, low + width)], "steps": steps, "duration": duration, **chosen}


def as_inequalities(bounds, steps, duration, total=None, min_total=None, rate=None, start=None, end=None):
    """The limits as `matrix @ path <= right`, straight from their definitions."""
    (low, high), dt, eye = bounds[0], duration / steps, np.eye(steps)
    rows = [(eye, high), (-eye, -low)]
    if total is not None:
        rows.append((np.full((1, steps), dt), total))
    if min_total is not None:
        rows.append((np.full((1, steps), -dt), -min_total))
    for sign in (1, -1):
        if rate is not None:
            rows.append((sign * np.diff(eye, axis=0), rate * dt))
        rows += [(sign * eye[[at]], sign * value) for at, value in ((0, start), (-1, end)) if value is not None]
    return np.vstack([part for part, _ in rows]), np.concatenate([[right] * len(part) for part, right in rows])


def linear(gains):
    return lambda rows: Scores(rows @ gains, torch.zeros(len(rows)))


def test_emptiness_agrees_with_linear_programming_and_every_path_obeys():
    rng, empty = np.random.default_rng(0), 0
    for _ in range(120):
        limits = random_limits(rng)
        matrix, right = as_inequalities(**limits)
        if linprog(np.zeros(limits["steps"]), matrix, right, bounds=(None, None)).status == 2:
            empty += 1
            with pytest.raises(ValueError, match="The space is empty"):
                PathSpace(**limits)
            continue
        space = PathSpace(**limits)
        wild = 3 * torch.randn(8, space.steps, 1, dtype=torch.float64)
        nearby = nearby_paths(wild, space.limits.region.span, torch.Generator().manual_seed(0))
        paths = np.concatenate([space.sample(8), space.from_unit(wild), space.from_unit(nearby)])
        assert (paths[..., 0] @ matrix.T <= right + 1e-12).all()
        assert (paths.sum(1) * space.dt <= limits.get("total", np.inf)).all()
        assert all(space.contains(path) for path in paths)
        assert space.bounds[0, 0] or all(space.contains(path) for path in paths.astype(np.float32))
        np.testing.assert_allclose(space.from_unit(space.to_unit(paths)), paths, rtol=0, atol=1e-10)
        for path in paths[:4] + rng.normal(size=paths[:4].shape) * np.ptp(space.bounds) * 0.02:
            assert space.contains(path) == (matrix @ path[:, 0] <= right).all()
    assert 20 < empty < 100


def test_each_channel_has_its_own_limits():
    space = PathSpace([(0, 2), (280, 320), (5, 5)], 10, total=[3, None, None], rate=[None, 1, None], end=[0, 300, None])
    paths = space.sample(32)
    assert paths[..., 0].sum(1).max() == pytest.approx(3) and np.abs(np.diff(paths[..., 1])).max() == pytest.approx(1)
    assert (paths[:, -1] == [0, 300, 5]).all() and (paths[..., 2] == 5).all()


@pytest.mark.parametrize(
    "total",
    [
        [Decimal(3), None],
        (3, pd.NA),
        np.ma.masked_equal([3, 9999], 9999),
        pd.Series([3, None], dtype="Int64"),
        pd.Series({"heat": None, "feed": 3}, dtype=object),
    ],
)
def test_limits_as_users_hold_them(total):
    bounds = pd.DataFrame({"low": [0, 280], "high": [2, 320]}, index=["feed", "heat"])
    expected = {"bounds": [[0, 2], [280, 320]], "steps": 4, "duration": 4, "total": [3, None]}
    assert PathSpace(bounds, 4, total=total).arguments() == expected | {"channel_names": ["feed", "heat"]}


@pytest.mark.parametrize(
    ("limits", "only"),
    [
        ({"start": 0, "end": 0.9, "rate": 0.3}, [0, 0.3, 0.6, 0.9]),
        ({"total": 0}, [0] * 4),
        ({"min_total": 4}, [1] * 4),
        ({"rate": 0, "total": 2, "min_total": 2}, [0.5] * 4),
    ],
)
def test_a_space_of_one_path(limits, only):
    np.testing.assert_allclose(PathSpace([(0, 1)], 4, **limits).sample(3)[..., 0], [only] * 3, atol=1e-13)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": (0, 1)}, "pair for each channel"),
        ({"bounds": [(1, 0)]}, "low <= high"),
        ({"bounds": [(0, np.inf)]}, "finite"),
        ({"bounds": [(0, 1)] * 40}, "not for each step"),
        ({"steps": 2.5}, "steps must be an integer"),
        ({"steps": 10**9}, "from 2 to 100000"),
        ({"duration": 0}, "duration must be above 0"),
        ({"bounds": np.ma.masked_equal([(0, 9999)], 9999)}, "none missing"),
        ({"bounds": [("0", "1")]}, "holds text"),
        ({"duration": pd.Timedelta("1h")}, "duration must be a finite number"),
        ({"total": np.nan}, "total must be finite"),
        ({"rate": [1, 2]}, "2 entries for 1 channels"),
        ({"rate": -1}, "negative"),
        ({"start": 2}, "start=2 is outside"),
        ({"start": 0, "end": 1, "rate": 0.01}, "needs a rate of 0.0344"),
        ({"start": 1, "rate": 0.25, "total": 2}, "lowest path uses 2.5"),
        ({"bounds": [(0, 1), (0, 1)], "total": 3}, "use shared_total"),
        ({"bounds": [(0, [1, 2])]}, "one for each of 30 steps"),
        ({"bounds": [([0, 2], 1)], "steps": 2}, r"got \(2, 1\) at step 1 of channel 0"),
        ({"bounds": [([1, 0], [1, 0])], "steps": 2, "monotone": "up"}, "monotone='up'.* at least 1 and at most 0"),
        ({"monotone": "rising"}, '"up", "down" or None'),
        ({"shared_total": 5}, "map a tuple of channels"),
        ({"shared_total": {(0, 1): 5}}, "from 0 to 0, got 1"),
        ({"bounds": [(1, 2)] * 2, "shared_total": {(1, 0): 59}}, r"\(0, 1\)\]=59, but those channels use at least 60"),
        ({"resolution": 0}, "not above 0"),
        ({"bounds": [(0.2, 0.8)], "resolution": 1}, "resolution=1"),
        ({"resolution": 0.5, "start": 0.2}, "start=0.2 is no multiple"),
        ({"resolution": 0.5, "rate": 0.2}, "under resolution=0.5"),
        ({"resolution": 1, "total": 2.5, "min_total": 2.5}, "multiples of resolution=1"),
        ({"settings": {"dose": (1, 0)}}, "high end of the setting 'dose' must be at least 1"),
        ({"settings": {"strain": ("A", "B")}}, "list of categories"),
        ({"settings": {"strain": ["A", "A"]}}, "distinct"),
        ({"settings": {"strain": ["A", ""]}}, "none missing or empty"),
        ({"settings": {"fan": range(0)}}, "not empty"),
    ],
)
def test_bad_spaces_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        PathSpace(**{"bounds": [(0, 1)], **arguments})


@pytest.mark.parametrize(
    "limits",
    [{}, {"total": 2.5}, {"min_total": 7}, {"total": 3, "min_total": 3}, {"rate": 0.2, "start": 0.5, "total": 3}],
)
def test_the_search_finds_the_linear_programmes_vertex(limits):
    limits = {"bounds": [(0, 1)], "steps": 8, "duration": 8, **limits}
    space, gains = PathSpace(**limits), np.array([1, 3, -2, 0.5, 4, -1, 2, -3])
    domain = Domain(space.limits, space.setting_codes)
    rows = domain.smooth_rows(8, seed=0)
    found = best_row(linear(torch.tensor(gains)), domain, rows, rows, seed=0)
    assert gains @ found.numpy() == pytest.approx(-linprog(-gains, *as_inequalities(**limits)).fun, abs=1e-6)


@pytest.mark.parametrize("limits", [{}, {"total": 6}, {"changes": 2}])
def test_the_search_reaches_a_safe_region_that_holds_none_of_its_candidates(limits):
    def pulled_outwards(rows):
        risks = (rows - 0.3).square().sum(1) - 0.01
        return Scores(rows.sum(1) - 100 * risks.clamp_min(0) ** 2, risks)

    space = PathSpace([(0, 1)], 8, **limits)
    domain = Domain(space.limits, space.setting_codes)
    rows = domain.repair(domain.smooth_rows(8, seed=0))
    assert (pulled_outwards(rows).risks > 0).all()
    found = best_row(pulled_outwards, domain, rows, rows, seed=0)
    assert pulled_outwards(found[None]).risks <= 0 and found.mean() > 0.31


def test_bounds_by_step_follow_their_times():
    assert PathSpace([(0, pd.Series({4: 3, 2: 2, 0: 1}))], 3, duration=6).arguments()["bounds"] == [[0, [1, 2, 3]]]
    with pytest.raises(ValueError, match="times of a bound of channel 0 are 0, 1, 5"):
        PathSpace([(0, pd.Series({0: 1, 1: 2, 5: 3}))], 3, duration=6)


@pytest.mark.parametrize(
    ("limits", "fault"),
    [
        ({"bounds": [(0, 9), (0, [9, 2, 9])]}, "in channel 'heat', step 1 is 3, outside the bounds (0, 2)"),
        ({"start": [None, 0]}, "in channel 'heat', start=0, but the path starts at 1"),
        ({"end": [5, None]}, "in channel 'feed', end=5, but the path ends at 0"),
        ({"rate": [None, 0.75]}, "in channel 'heat', rate=0.75, but the change after step 0 has a rate of 1"),
        ({"monotone": [None, "up"]}, "in channel 'heat', monotone='up', but the change after step 1 is -1"),
        ({"resolution": 2}, "in channel 'heat', step 0 is 1, which is no multiple of resolution=2"),
        ({"total": [None, 10]}, "in channel 'heat', total=10, but the path uses 12"),
        ({"min_total": [5, None]}, "in channel 'feed', min_total=5, but the path uses 4"),
        ({"shared_total": {("feed", "heat"): 15}}, "shared_total[(0, 1)]=15, but those channels use 16"),
        ({"settings": {"dose": (0, 1)}}, "the setting 'dose' must be in (0.0, 1.0), but is 2"),
    ],
)
def test_the_limit_that_a_trial_breaks_is_named(limits, fault):
    space = PathSpace(**{"bounds": [(0, 9)] * 2} | limits, steps=3, duration=6, channel_names=["feed", "heat"])
    optimizer = Optimizer(space)
    plan = (np.array([[2, 1], [0, 3], [0, 2]]), dict.fromkeys(space.settings, 2))
    with pytest.warns(UserWarning) as caught:
        optimizer.tell(plan, 1)
        optimizer.tell([plan, plan], [2, 3])
    one, several = (str(warning.message) for warning in caught)
    assert one.startswith(f"Trial 0 lies outside the space: {fault}.") and not space.contains(plan)
    assert several.startswith(f"Trial 1 lies outside the space: {fault}. So do 1 more.")


def test_a_long_path_is_searched_on_fewer_points():
    grid = Grid(PathSpace([(0, 10)], 1000).limits)
    coarse = torch.rand(64, 1, dtype=torch.float64)
    expected = np.interp(np.linspace(0, 63, 1000), range(64), 10 * coarse[:, 0])
    np.testing.assert_allclose(grid.write(coarse)[:, 0], expected, atol=1e-10)
    np.testing.assert_allclose(grid.read(grid.write(coarse)), coarse, atol=1e-10)


def random_campaign(rng):
    """Two channels of few steps, with any mixture of the limits."""
    steps = int(rng.integers(2, 7))

    def sometimes(limit, chance=0.4):
        return limit if rng.random() < chance else None

    lows = rng.integers(-2, 2, (2, steps)) + rng.choice([0, 0.3])
    exact = sometimes(float(rng.integers(0, 2 * steps)), 0.2)
    return {
        "bounds": [(low.tolist(), (low + rng.integers(1, 6, steps)).tolist()) for low in lows],
        "steps": steps,
        "duration": steps / 2,
        "total": [exact, sometimes(rng.uniform(0, steps))],
        "min_total": [exact, sometimes(rng.uniform(0, steps / 2))],
        "rate": [sometimes(rng.uniform(2, 5)) for _ in range(2)],
        "monotone": [sometimes(str(rng.choice(["up", "down"]))) for _ in range(2)],
        "resolution": [sometimes(1, 0.7), sometimes(0.1, 0.6)],
        "shared_total": sometimes({(0, 1): rng.uniform(0, 1.5 * steps)}, 0.7),
    }


def as_programme(bounds, steps, duration, total, min_total, rate, monotone, resolution, shared_total):
    """The limits as `low <= matrix @ path.T.ravel() <= high`, and each value's unit, or NaN."""
    dt = duration / steps
    rows = []
    for channel, values in enumerate(np.split(np.eye(2 * steps), 2)):
        changes = np.diff(values, axis=0)
        most_change = dt * (rate[channel] or np.inf)
        rows.append((values, *bounds[channel]))
        rows.append((changes, 0 if monotone[channel] == "up" else -most_change, np.inf))
        rows.append((changes, -np.inf, 0 if monotone[channel] == "down" else most_change))
        least, most = np.array([min_total[channel], total[channel]], dtype=float)
        rows.append((dt * values.sum(0)[None], np.fmax(least, -np.inf), np.fmin(most, np.inf)))
    if shared_total:
        rows.append((np.full((1, 2 * steps), dt), -np.inf, shared_total[0, 1]))
    low, high = (np.concatenate([np.broadcast_to(row[side], len(row[0])) for row in rows]) for side in (1, 2))
    return np.vstack([row[0] for row in rows]), low, high, np.repeat(np.array(resolution, dtype=float), steps)


def has_a_solution(matrix, low, high, units):
    constraint = LinearConstraint(matrix * np.nan_to_num(units, nan=1), low, high)
    return milp(np.zeros(len(units)), constraints=constraint, integrality=~np.isnan(units), bounds=(-99, 99)).success


def obeys(paths, matrix, low, high, units):
    values = paths.transpose(0, 2, 1).reshape(len(paths), -1)
    is_whole = ~(np.abs(values / units - np.rint(values / units)) > 1e-9).any(1)
    return is_whole & ((values @ matrix.T >= low - 1e-9) & (values @ matrix.T <= high + 1e-9)).all(1)


def test_emptiness_agrees_with_integer_programming_and_every_path_obeys():
    rng, empty = np.random.default_rng(0), 0
    for _ in range(150):
        limits = random_campaign(rng)
        programme = as_programme(**limits)
        if not has_a_solution(*programme):
            empty += 1
            with pytest.raises(ValueError, match="The space is empty"):
                PathSpace(**limits)
            continue
        space = PathSpace(**limits)
        assert PathSpace(**space.arguments()).arguments() == space.arguments()
        wild = torch.tensor(rng.normal(0.5, 0.7, (16, space.steps, 2)))
        paths = np.concatenate([space.sample(4), space.from_unit(wild), space.from_unit(wild[:, :1].expand_as(wild))])
        assert obeys(paths, *programme).all(), limits
        np.testing.assert_allclose(space.from_unit(space.to_unit(paths)), paths, rtol=0, atol=1e-9)
        moved = paths[:8] + rng.choice([0, 1, -1, 0.25], paths[:8].shape, p=[0.85, 0.05, 0.05, 0.05])
        assert [space.contains(path) for path in moved] == obeys(moved, *programme).tolist()

        prefix = paths[5, : rng.integers(1, space.steps)]
        finished = Optimizer(space).ask(2, prefix=prefix)
        assert (finished[:, : len(prefix)] == prefix).all() and obeys(finished, *programme).all(), limits
    assert 20 < empty < 110


def test_with_no_budget_each_value_goes_to_the_nearest_whole_unit():
    wanted = np.random.default_rng(0).uniform(0, 5, (4, 9, 1))
    space = PathSpace([(0, 5)], 9, resolution=1)
    np.testing.assert_array_equal(space.from_unit(space.to_unit(wanted)), wanted.round())
    assert not np.signbit(space.from_unit(torch.zeros(9, 1))).any()


@pytest.mark.parametrize("resolution", [None, 1])
def test_the_search_spends_a_shared_budget_where_it_gains_most(resolution):
    limits = {"total": [None, 3], "min_total": [None, None], "rate": [4, None], "monotone": [None, "up"]}
    limits |= {"bounds": [(0, [1, 4, 4, 4]), (0, 2)], "steps": 4, "duration": 2, "resolution": [resolution] * 2}
    limits |= {"shared_total": {(0, 1): 5}}
    space, gains = PathSpace(**limits), np.array([[3, -1], [5, 1], [-2, 0.5], [1.5, 4]])
    matrix, low, high, units = as_programme(**limits)
    best = milp(-gains.T.ravel(), constraints=LinearConstraint(matrix, low, high), integrality=~np.isnan(units))
    domain = Domain(space.limits, space.setting_codes)
    rows, unit_gains = domain.repair(domain.smooth_rows(8, seed=0)), torch.tensor(gains * [4, 2]).flatten()
    (path,), _ = domain.write(best_row(linear(unit_gains), domain, rows, rows, seed=0)[None])
    assert (path * gains).sum() == pytest.approx(-best.fun, abs=1e-5)


def test_settings_are_spread_evenly_over_their_values():
    settings = {"strain": ["A", 2, (3, 4)], "dose": (10, 20), "fan": range(8, 0, -2)}
    space = PathSpace([(0, 1)], 4, settings=settings)
    plans = space.sample(128)
    table = pd.DataFrame([plan.settings for plan in plans])
    assert table["fan"].value_counts().to_dict() == {2: 32, 4: 32, 6: 32, 8: 32} and table["fan"].dtype == int
    assert sorted(table["strain"].value_counts()) == pytest.approx([128 / 3] * 3, abs=2)
    assert np.histogram(table["dose"], 4, (10, 20))[0].tolist() == [32] * 4
    path, allowed = plans[0]
    assert all(map(space.contains, plans))
    assert not any(space.contains(path, allowed | wrong) for wrong in ({"fan": 3}, {"fan": 10}, {"dose": 21}))
