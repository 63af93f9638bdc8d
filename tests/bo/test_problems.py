"""The problems against their published equations, which are written out here and solved by SciPy or in closed form."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import brentq, minimize

from gpsig.bo import PathSpace, problems

GRAVITY = 9.80665


def final_state(rates, state, controls, duration):
    """The end of `state' = rates(time, state, control)`, with each control held for an equal time."""
    edges = np.linspace(0, duration, len(controls) + 1)
    for start, stop, control in zip(edges[:-1], edges[1:], controls, strict=True):
        state = solve_ivp(rates, (start, stop), state, method="LSODA", args=[control], rtol=1e-10, atol=1e-12).y[:, -1]
    return state


def batch_yield(temperatures):
    def rates(_, state, temperature):
        a, b = state
        k1 = 4000 * np.exp(-2500 / temperature)
        k2 = 620_000 * np.exp(-5000 / temperature)
        return [-k1 * a**2, k1 * a**2 - k2 * b]

    return final_state(rates, [1, 0], temperatures, 1)[1]


def tube_yield(blends, lengths=None):
    """The equations are linear, so each stretch of the tube is a matrix exponential."""
    lengths = np.full(len(blends), 1 / len(blends)) if lengths is None else lengths
    state = np.array([1, 0])
    for u, length in zip(blends, lengths, strict=True):
        state = expm(length * np.array([[-u, 10 * u], [u, -1 - 9 * u]])) @ state
    return 1 - state.sum()


def secreted_protein(feeds):
    """In amounts, where the product works in concentrations."""

    def rates(_, state, feed):
        secreted, protein, cells, glucose, volume = state
        g = glucose / volume
        growth = 21.87 * g / ((g + 0.4) * (g + 62.5))
        secretion = 4.75 * growth / (0.12 + growth) * (protein - secreted)
        expression = g * np.exp(-5 * g) / (0.1 + g) * cells
        return [secretion, expression, growth * cells, 20 * feed - 7.3 * growth * cells, feed]

    return final_state(rates, [0, 0, 1, 5, 1], feeds, 15)[0]


def minus_descent_time(heights):
    """On each straight wire the bead accelerates evenly, so its time solves a quadratic."""
    width = 10 / (len(heights) - 1)
    speed = 0.0
    time = 0.0
    for drop in -np.diff(heights):
        length = np.hypot(width, drop)
        acceleration = GRAVITY * drop / length
        roots = np.roots([acceleration / 2, speed, -length])
        on_this_wire = roots[roots > 0].min()
        speed += acceleration * on_this_wire
        time += on_this_wire
    return -time


def cycloid():
    """The radius and the last angle of the cycloid from (0, 0) to (10, -5), and the time down it."""
    angle = brentq(lambda a: (a - np.sin(a)) - 2 * (1 - np.cos(a)), 1, 6)
    radius = 5 / (1 - np.cos(angle))
    return radius, angle, angle * np.sqrt(radius / GRAVITY)


@pytest.mark.parametrize(
    ("make", "oracle", "tolerance"),
    [
        (problems.batch_reactor, batch_yield, {"rel": 1e-6}),
        (problems.catalyst_mixing, tube_yield, {"rel": 1e-6}),
        (problems.park_ramirez, secreted_protein, {"abs": 0.005}),
    ],
)
@pytest.mark.parametrize("steps", [5, 7])
def test_a_reactor_follows_its_equations(make, oracle, tolerance, steps):
    problem = make(steps)
    low, high = problem.space.bounds[0]
    abrupt = np.where(np.arange(steps) == 3, high, low)
    for controls in [abrupt, *np.random.default_rng(0).uniform(low, high, (3, steps))]:
        assert problem(controls) == pytest.approx(oracle(controls), **tolerance)


@pytest.mark.parametrize(
    ("make", "oracle", "published", "grid_error"),
    [
        (problems.batch_reactor, batch_yield, 0.6108, 5e-4),
        (problems.catalyst_mixing, tube_yield, 0.04806, 2e-4),
        (problems.park_ramirez, secreted_protein, 32.7, 5e-3),
        (problems.brachistochrone, minus_descent_time, -1.8016, 4e-3),
    ],
)
def test_a_direct_solve_falls_just_short_of_the_known_optimum(make, oracle, published, grid_error):
    problem = make()
    path, value = problem.solve(starts=1)
    true_value = oracle(path[:, 0])
    assert problem.optimum == published and problem.space.contains(path)
    assert value == pytest.approx(true_value, rel=1e-4)
    assert 0 < (published - true_value) / abs(published) < grid_error


def test_a_direct_solve_projects_a_target_onto_the_budget():
    target = np.array([0.9, 0.5, 0.7, 0.3])
    problem = problems.Problem(PathSpace([(0, 1)], 4, total=2), lambda path: -np.sum((path[:, 0] - target) ** 2))
    path, value = problem.solve(starts=1)
    np.testing.assert_allclose(path[:, 0], target - 0.1, atol=1e-6)
    assert value == pytest.approx(-0.04)


def test_the_tubes_optimum_is_that_of_the_best_singular_arc():
    def loss(design):
        first, last, blend = design
        return -tube_yield([1, blend, 0], [first, 1 - first - last, last])

    best = minimize(loss, [0.1, 0.3, 0.2], method="Nelder-Mead", options={"fatol": 1e-12})
    assert problems.catalyst_mixing().optimum == round(-best.fun, 5)


def test_descent_time_on_the_cycloid_and_on_a_ramp():
    radius, last_angle, time = cycloid()
    angles = np.linspace(0, last_angle, 500)
    x = radius * (angles - np.sin(angles))
    y = radius * (np.cos(angles) - 1)
    assert problems.descent_time(x, y) == pytest.approx(time, rel=1e-5)
    assert problems.brachistochrone().optimum == round(-time, 4)
    assert problems.brachistochrone()(np.linspace(0, -5, 30)) == pytest.approx(-np.sqrt(2 * 125 / (GRAVITY * 5)))
    assert problems.brachistochrone(4)([0, 0, -3, -5]) == -np.inf


def test_no_wire_beats_the_cycloid():
    x = 10 * np.linspace(0, 1, 80) ** 3
    root_depths = np.sqrt(x[1:-1] / 2)
    best = minimize(lambda z: problems.descent_time(x, -np.concatenate([[0], z**2, [5]])), root_depths)
    assert 0 < problems.descent_time(x, -np.r_[0, best.x**2, 5]) - cycloid()[2] < 4e-4


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [([0, 1, 2], [0, -1], "3 positions, but y has 2"), ([0, 1], np.ma.masked_equal([0, -9], -9), "position 1")],
)
def test_a_wire_with_a_missing_point_is_refused(x, y, message):
    with pytest.raises(ValueError, match=message):
        problems.descent_time(x, y)


def test_more_cheese_is_not_more_gold():
    gold = problems.cheese_machine(np.linspace(0, 10, 101))
    assert gold[0] == 0 and gold[-1] < gold.max() * 0.7
    assert ((gold[1:-1] > gold[:-2]) & (gold[1:-1] > gold[2:])).sum() >= 3
    assert gold[50] == pytest.approx(8 + 1.5 * np.sin(np.radians(500)) ** 2)


def test_the_machines_euler_steps_converge_to_its_equations():
    def rates(hour, state, feed):
        melting, heat, _ = state
        power = 1 - 0.4 * np.sin(2 * np.pi * hour / 24)
        return [feed - melting, (melting - heat) / 3, power * melting * np.exp(-(((heat - 1) / 0.7) ** 2))]

    feeds = np.array([0.2, 0, 1.5, 0.3])
    exact = final_state(rates, [0, 0, 0], feeds, 24)[2]
    coarse, fine = (problems.cheese_schedule(4 * parts)(feeds.repeat(parts)) - exact for parts in (200, 2000))
    assert abs(fine) < 1e-3 * exact and coarse / fine == pytest.approx(10, rel=0.05)


def test_the_machine_remembers_and_its_budget_binds():
    problem = problems.cheese_schedule(8)
    path, gold = problem.solve(starts=1)
    assert path.sum() * 3 == pytest.approx(12) and problem.space.contains(path)
    assert gold > 1.2 * max(problem(path[::-1]), problem(np.full(8, 0.5)))


def imbalance(efforts):
    def rates(_, state, u):
        x, y, _ = state
        return [x - x * y - 0.4 * x * u, -y + x * y - 0.2 * y * u, (x - 1) ** 2 + (y - 1) ** 2]

    return -final_state(rates, [0.5, 0.7, 0], efforts, 12)[2]


def swing_energy(pushes):
    """As the work that was done on it, less friction's."""

    def rates(_, state, push):
        angle, speed, _ = state
        return [speed, push - np.sin(angle) - 0.1 * speed, push * speed - 0.1 * speed**2]

    return final_state(rates, [0, 0, 0], pushes, 15)[2]


def test_the_fisherys_best_effort_switches_to_full():
    problem = problems.fishery()
    path, value = problem.solve(starts=1)
    assert value == pytest.approx(imbalance(path[:, 0]), rel=1e-4) and 0 < problem.optimum - value < 2e-3
    assert np.diff(path[:, 0]).max() > 0.9


def test_the_best_push_flips_four_times():
    path, value = problems.swing().solve(starts=2)
    assert value == pytest.approx(swing_energy(path[:, 0]), rel=1e-4)
    assert np.abs(path).min() > 0.19 and np.count_nonzero(np.diff(np.sign(path[:, 0]))) == 4


def test_the_culture_follows_its_equations():
    def rates(_, state, feeds):
        x, s, a, w, p, _ = state
        f, n, poison, o, b = s / (s + 2), a / (a + 1), w**2 / (w**2 + 64), 0.4 * s / (s + 15), 0.3 * a / (a + 8)
        mu = 0.7 * f * n * (1 - poison)
        pi, delta = 0.14 * f * n / (1 + 3 * mu), 0.6 * (poison + (1 - f) ** 4)
        uptakes = np.array([mu + 0.3 * f + o, 0.5 * mu + 3 * pi + b]) * x
        return [(mu - delta) * x, *(feeds - uptakes), (o + b) * x - 0.2 * w, pi * x, 0.1 * delta * x + 0.002 * s * p]

    feeds = np.random.default_rng(0).uniform(0, 4, (7, 2))
    *_, product, debris = final_state(rates, [0.6, 4, 2, 0, 0, 0], feeds, 14)
    expected = {"titre": product, "impurity": debris / (product + debris)}
    assert problems.cell_culture(7)(feeds, strain="C", inoculum=0.6) == pytest.approx(expected, rel=1e-4)


def test_the_cultures_limit_and_budget_both_bind():
    problem = problems.cell_culture(4)
    (path, settings), titre = problem.solve(starts=1)
    assert problem(path, **settings) == pytest.approx({"titre": titre, "impurity": 0.2}, rel=1e-4)
    assert path.sum() * 3.5 == pytest.approx(60) and settings["strain"] == "B"


def test_the_battery_follows_its_equations():
    def rates(_, state, u):
        c, b, heat, _ = state
        s = np.exp((25 - heat) / 25)
        wear = u * np.logaddexp(0, 10 * (c + b + 0.15 * u * s - 1)) / 10 + 0.01 * (c + b) / s**2
        return [(u * (1 - c**8) - 0.08) / 60, 0.02 * u - b / (3 * s), 0.6 * u**2 * s - 0.09 * (heat - 15), -wear]

    currents = [1, 2, 2.5, 3.5]  # rising, so that the end is the hottest
    charge, _, temperature, health = final_state(rates, [0.1, 0, 20, 0], currents, 20)
    expected = {"charge": charge, "health": health, "temperature": temperature}
    assert problems.fast_charge(4)(currents, preheat=20, fan=2) == pytest.approx(expected, rel=1e-5)


def test_a_direct_solve_traces_a_known_front():
    """With a² + b² <= radius², the front is an arc of the larger circle."""

    def outcomes(path, radius):
        return {"a": path[0, 0], "b": path[1, 0], "excess": np.hypot(*path[:, 0]) - radius}

    space = PathSpace([(0, 3)], 2, settings={"radius": [1, 2]})
    limits = {"excess": (None, 0), "a": (0.5, None)}
    front = problems.Problem(space, outcomes, None, ["a", "b"], limits).solve_front(4)
    a, b = np.array([trial.path[:, 0] for trial in front]).T
    np.testing.assert_allclose([a, np.hypot(a, b)], [[2, 1.5, 1, 0.5], [2] * 4], atol=1e-4)
