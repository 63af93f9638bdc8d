"""A model moves every tensor that it is given to its own device."""

import numpy as np
import pytest
import torch
from botorch.sampling import SobolQMCNormalSampler

from gpsig.models import VariationalPathGP
from tests.devices.problems import AGES, CLASSES, GROUPS, KINDS, OUTPUTS, PATHS, PROBLEMS, RAGGED, TARGETS, TIMES, on

pytestmark = pytest.mark.cuda

GIVEN = {
    "paths": PATHS[:2] + 0.1,
    "rows": (PATHS[:2] + 0.1).reshape(2, -1),
    "targets": OUTPUTS[:2],
    "noise": np.full((2, 3), 0.3),
    "mask": np.array([[1, 0, 1], [0, 1, 1]]),
}


def fantasy(model, rows, **options):
    return model.fantasize(rows, SobolQMCNormalSampler(torch.Size([2])), **options).posterior(rows).variance


def told(model):
    return model.posterior(PATHS[:3]).mean


CALLS = {
    "call": lambda model, rows, **_: model(rows).mean,
    "forward": lambda model, rows, **_: model.forward(rows).covariance_matrix,
    "pack": lambda model, paths, **_: model.pack(paths),
    "predict": lambda model, paths, **_: model.predict(paths)[0],
    "posterior": lambda model, rows, noise, **_: model.posterior(rows, observation_noise=noise).variance,
    "condition": lambda model, rows, targets, noise, **_: told(model.condition_on_observations(rows, targets, noise)),
    "get_fantasy_model": lambda model, rows, targets, noise, **_: told(model.get_fantasy_model(rows, targets, noise)),
    "fantasize with noise": lambda model, rows, noise, **_: fantasy(model, rows, observation_noise=noise),
    "fantasize with a mask": lambda model, rows, mask, **_: fantasy(model, rows, evaluation_mask=mask.bool()),
}
each_direction = pytest.mark.parametrize(("home", "away"), [("cuda", "cpu"), ("cpu", "cuda")])


def assert_same(found, expected, device):
    assert found.device.type == device
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=1e-6)


@pytest.mark.quick
@each_direction
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CALLS)
def test_a_method_takes_tensors_from_elsewhere(name, kind, home, away):
    model = PROBLEMS["outputs"].model(kind).eval()
    expected = CALLS[name](model, **on("cpu", GIVEN))
    assert_same(CALLS[name](model.to(home), **on(away, GIVEN)), expected, home)


@each_direction
@pytest.mark.parametrize("name", ["posterior", "fantasize with noise"])
def test_a_subset_of_the_outputs_does_too(name, home, away):
    model = PROBLEMS["outputs"].model("exact").subset_output([2, 0])
    given = GIVEN | {"noise": GIVEN["noise"][:, :2]}
    expected = CALLS[name](model, **on("cpu", given))
    assert_same(CALLS[name](model.to(home), **on(away, given)), expected, home)


@each_direction
@pytest.mark.parametrize("count", [len(PATHS), 20])
def test_new_training_data_comes_from_elsewhere(count, home, away):
    def retold(home, away):
        model = PROBLEMS["plain"].model("exact").to(home)
        model.set_train_data(*on(away, [-PATHS[:count].reshape(count, -1), TARGETS[:count]]), count == len(PATHS))
        return told(model)

    assert_same(retold(home, away), retold("cpu", "cpu"), home)


@each_direction
@pytest.mark.parametrize("kind", KINDS)
def test_all_that_goes_with_the_paths_follows_them(kind, home, away):
    def predict(home, away):
        paths = on(home, RAGGED)
        beside = on(away, {"times": TIMES, "covariates": AGES})
        model = KINDS[kind](paths, on(away, TARGETS), groups=on(away, GROUPS), **beside)
        model.fit(**{"steps" if kind == "exact" else "epochs": 1}, verbose=False)
        return model.predict(paths, **beside)[0]

    assert_same(predict(home, away), predict("cpu", "cpu"), home)


@each_direction
def test_labels_and_inducing_paths_follow_the_training_paths(home, away):
    def predict(home, away):
        labels, classes, inducing = on(away, [CLASSES, np.arange(3), PATHS[:5]])
        model = VariationalPathGP(on(home, PATHS), labels, likelihood="multiclass", classes=classes, inducing=inducing)
        return model.fit(epochs=1, verbose=False).predict_proba(inducing)

    assert_same(predict(home, away), predict("cpu", "cpu"), home)


@pytest.mark.parametrize("likelihood", ["bernoulli", "multiclass"])
def test_a_model_stays_on_the_cpu_while_a_card_is_the_default(likelihood):
    def predict():
        model = VariationalPathGP(on("cpu", PATHS), TARGETS > 0, likelihood=likelihood, inducing=5)
        return model.fit(epochs=1, verbose=False).predict_proba(PATHS[:3])

    with torch.device("cuda"):
        found = predict()
    assert_same(found, predict(), "cpu")
