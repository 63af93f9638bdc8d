import numpy as np
import pytest

from gpsig.bo import Optimizer, PathSpace

pytestmark = pytest.mark.cuda

PREFIX = np.full((2, 1), 0.5)
FAILED_TRIAL = 3


@pytest.fixture(params=[10**9, 0], ids=["small steps on the CPU", "all on the card"], autouse=True)
def work_on_the_card(request, monkeypatch):
    monkeypatch.setattr("gpsig.bo.learning.CELLS_WORTH_A_CARD", request.param)
    monkeypatch.setattr("gpsig.bo.strategy.CARD_CANDIDATES", 1)


def run_first_trials(optimizer, outcome):
    plans = optimizer.ask(7)
    for number, plan in enumerate(plans):
        optimizer.tell(plan, None if number == FAILED_TRIAL else outcome(plan))
    return plans


def reloaded(optimizer, file, device):
    optimizer.save(file)
    return Optimizer.load(file, device=device)


# Rounding may send a search elsewhere, so of proposals only the shape and the fixed parts are compared.


def test_one_objective(assert_same_on_the_card, tmp_path):
    def use(device):
        optimizer = Optimizer(PathSpace([(0, 1)], 5), device=device, first_trials=6)
        paths = run_first_trials(optimizer, lambda path: path[:2].sum() - path.sum() / 2)
        results = [*optimizer.predict(paths), optimizer.model.num_outputs]
        results += [optimizer.ask(2).shape, optimizer.ask(prefix=PREFIX, replaces=[])[:2]]
        return [
            *results,
            reloaded(optimizer, tmp_path / f"{device}.pt", device).ask().shape,
            optimizer.recommend().shape,
        ]

    assert_same_on_the_card(use)


def test_settings_several_objectives_and_a_constraint(assert_same_on_the_card, tmp_path):
    space = PathSpace([(0, 1)], 5, settings={"heat": (0.0, 1.0), "kind": ["u", "v"]})

    def outcome(plan):
        return {"a": plan.path[:2].sum(), "b": -plan.path.sum(), "c": plan.path[-1, 0]}

    def use(device):
        goals = {"objectives": ["a", "b"], "constraints": {"c": (None, 0.7)}}
        optimizer = Optimizer(space, device=device, first_trials=6, **goals)
        plans = run_first_trials(optimizer, outcome)
        results = [*optimizer.predict(plans).values(), len(optimizer.ask(2))]
        continued = optimizer.ask(prefix=PREFIX, settings={"heat": 0.5, "kind": "u"}, replaces=[])
        results += [continued.path[:2], continued.settings["heat"]]
        return [*results, reloaded(optimizer, tmp_path / f"{device}.pt", device).ask().path.shape]

    assert_same_on_the_card(use)
