"""Whatever was stored with release 0.2.0 opens, and predicts as it did."""

import shutil

import numpy as np
import pytest
import torch

import gpsig
from gpsig.models import ExactPathGP
from tests.support import released
from tests.support.folders import STORED

FOLDER = STORED / "0.2.0"
PREDICTIONS = torch.load(FOLDER / "predictions.pt")
FILES = released.MODELS | released.ESTIMATORS


def assert_as_then(predictions, name):
    np.testing.assert_allclose(predictions, PREDICTIONS[name], rtol=1e-7)


@pytest.mark.parametrize("name", FILES)
def test_a_file(name, tmp_path):
    program = FILES[name]
    model = program.kind.load(FOLDER / f"{name}.pt")
    assert_as_then(program.predictions(model), name)
    model.save(tmp_path / "again.pt")
    assert_as_then(program.predictions(program.kind.load(tmp_path / "again.pt")), name)


@pytest.mark.parametrize("name", released.MODELS)
def test_a_state_in_a_model_made_by_the_same_program(name, tmp_path):
    program = released.MODELS[name]
    model = program.model()
    model.load_state_dict(torch.load(FOLDER / f"{name}.state.pt"))
    assert_as_then(program.predictions(model), name)
    model.save(tmp_path / "whole.pt")
    assert_as_then(program.predictions(program.kind.load(tmp_path / "whole.pt")), name)


def test_a_model_of_running_paths():
    assert_as_then(released.RUNNING.predictions(ExactPathGP.load(FOLDER / "until.pt")), "until")


def test_a_checkpoint(tmp_path):
    file = shutil.copy(FOLDER / "checkpoint.pt", tmp_path)
    model = released.CHECKPOINTED.model().fit(epochs=released.EPOCHS, checkpoint=file, verbose=False)
    assert_as_then(released.CHECKPOINTED.predictions(model), "checkpoint")


def test_the_state_of_a_stock_model_with_the_default_kernel():
    model = released.stock_model()
    model.load_state_dict(torch.load(FOLDER / "stock.state.pt"))
    assert_as_then(released.stock_predictions(model), "stock")


def test_an_optimiser():
    optimizer = gpsig.bo.Optimizer.load(FOLDER / "optimizer.pt")
    assert_as_then(released.optimizer_predictions(optimizer), "optimizer")
