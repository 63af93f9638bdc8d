"""A step of either model's `fit` makes the host wait for the card once."""

from collections import Counter

import pytest

from tests.devices.problems import LABELS, PATHS, PROBLEMS, TABLE, TARGETS, Problem
from tests.support.waits import waits_of

pytestmark = [pytest.mark.cuda, pytest.mark.quick]

STEPS_IN_EPOCH = 3
ONE_OUTPUT = ["plain", "ragged, times", "covariates", "groups", "windows", "depth", "matern", "function", "fade"]
CLASSES = {
    "two classes": Problem(PATHS, TARGETS > 0, options={"likelihood": "bernoulli"}),
    "three classes": Problem(PATHS, LABELS, options={"likelihood": "multiclass"}),
    "classes, covariates": Problem(PATHS, LABELS, {"covariates": TABLE}, {"likelihood": "multiclass"}),
}


@pytest.fixture(autouse=True)
def one_round_of_steps(monkeypatch):
    """`steps` lengthens two rounds of a sum of views. These tests count those of one, and no other may stop early."""
    for name, steps in {"PATH_STEPS": 0, "WEIGHT_STEPS": 2, "NOISE_STEPS": 2}.items():
        monkeypatch.setattr(f"gpsig.models.exact.training.{name}", steps)


def waits_of_a_fit(problem, kind, steps):
    model = problem.model(kind).cuda()
    in_epochs = {"epochs": steps // STEPS_IN_EPOCH, "batch_size": len(problem.paths) // STEPS_IN_EPOCH}
    options = {"steps": steps} if kind == "exact" else in_epochs
    if getattr(model, "classes", None):
        options["calibrate"] = False  # its search takes as many tries as it needs, whatever the steps
    return Counter(waits_of(lambda: model.fit(**options, verbose=False)))


def assert_a_step_waits_once(problem, kind):
    for _ in range(2):  # the first time, constants go to the card
        added = waits_of_a_fit(problem, kind, steps=6) - waits_of_a_fit(problem, kind, steps=3)
    uploads = 1 if kind == "variational" else 0  # of the added epoch's order of the paths
    assert added.total() == 3 + uploads, added


@pytest.mark.parametrize("kind", ["exact", "variational"])
@pytest.mark.parametrize("name", ONE_OUTPUT)
def test_a_step_with_one_output(name, kind):
    assert_a_step_waits_once(PROBLEMS[name], kind)


@pytest.mark.parametrize("name", CLASSES)
def test_a_step_with_classes(name):
    assert_a_step_waits_once(CLASSES[name], "variational")


@pytest.mark.ptx
def test_the_launches_add_no_wait():
    assert_a_step_waits_once(PROBLEMS["ragged, times"], "exact")


def test_each_batch_of_the_closing_pass():
    def waits(batch_size):
        model = PROBLEMS["covariates"].model("variational").cuda()
        return Counter(waits_of(lambda: model.fit_posterior(batch_size=batch_size, verbose=False)))

    waits(batch_size=len(PATHS))
    added = waits(batch_size=len(PATHS) // 4) - waits(batch_size=len(PATHS))
    assert added.total() == 3, added
