"""Whatever was stored with release 0.2.0 opens, and predicts as it did."""

import pickle
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from botorch.models import ModelListGP
from gpytorch.kernels import AdditiveKernel

import gpsig
from gpsig.models import ExactPathGP
from tests.support import released
from tests.support.folders import STORED

FOLDER = STORED / "0.2.0"
PREDICTIONS = torch.load(FOLDER / "predictions.pt")


def assert_as_then(predictions, name):
    np.testing.assert_allclose(predictions, PREDICTIONS[name], rtol=1e-7)


@pytest.mark.parametrize("name", released.MODELS)
def test_a_file(name, tmp_path):
    program = released.MODELS[name]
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


def test_states_in_a_list_of_models():
    names = ["exact_windows", "exact_covariates", "variational"]
    together = ModelListGP(*(released.MODELS[name].model() for name in names))
    state = together.state_dict()
    state = {key: value for key, value in state.items() if not key.startswith("models.")}
    for position, name in enumerate(names):
        state |= {f"models.{position}.{key}": value for key, value in torch.load(FOLDER / f"{name}.state.pt").items()}
    together.load_state_dict(state)
    for name, model in zip(names, together.models, strict=True):
        assert_as_then(released.MODELS[name].predictions(model), name)


def test_a_state_finds_a_default_kernel_that_the_user_has_wrapped():
    program = released.MODELS["exact_windows"]
    model = program.model()
    model.covar_module = AdditiveKernel(model.covar_module)
    state = torch.load(FOLDER / "exact_windows.state.pt")
    model.load_state_dict({key.replace("covar_module.", "covar_module.kernels.0."): state[key] for key in state})
    assert_as_then(program.predictions(model), "exact_windows")


def test_a_state_leaves_a_model_its_dtype_its_mode_and_a_frozen_kernel():
    model = released.MODELS["exact"].model().float().eval()
    model.covar_module.requires_grad_(False)
    model.load_state_dict(torch.load(FOLDER / "exact.state.pt"), strict=False)
    assert not any(part.training for part in model.modules())
    assert {(each.dtype, each.requires_grad) for each in model.covar_module.parameters()} == {(torch.float32, False)}


@pytest.mark.parametrize("name", released.ESTIMATORS)
def test_an_estimator_is_fitted_again_to_the_data_in_its_file(name):
    program = released.ESTIMATORS[name]
    with pytest.warns(UserWarning, match="fitted again to its 12 training paths"):
        loaded = program.kind.load(FOLDER / f"{name}.pt")
    fresh = program.estimator(steps=loaded.steps, random_state=loaded._seed)
    np.testing.assert_allclose(program.predictions(loaded), program.predictions(fresh), rtol=1e-6)


def test_a_model_of_running_paths():
    assert_as_then(released.RUNNING.predictions(ExactPathGP.load(FOLDER / "until.pt")), "until")


def test_a_checkpoint(tmp_path):
    file = shutil.copy(FOLDER / "checkpoint.pt", tmp_path)
    model = released.CHECKPOINTED.model().fit(epochs=released.EPOCHS, checkpoint=file, verbose=False)
    assert_as_then(released.CHECKPOINTED.predictions(model), "checkpoint")


@pytest.mark.parametrize("copy", [lambda model: model, deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("name", released.STOCK)
def test_the_state_of_a_stock_model_with_the_default_kernel(name, copy):
    model = released.stock_model(name)
    model.covar_module = copy(model.covar_module)
    model.load_state_dict(torch.load(FOLDER / f"{name}.state.pt"))
    assert_as_then(released.stock_predictions(model), name)


def test_an_optimiser_keeps_its_trials_and_fits_todays_model_to_them():
    optimizer = gpsig.bo.Optimizer.load(FOLDER / "optimizer.pt")
    plans = released.PLANS[:-1]
    np.testing.assert_array_equal(optimizer.paths.reshape(plans.shape), plans)
    np.testing.assert_allclose(optimizer.values, [plan[:2].sum() - plan[2:].sum() for plan in plans])
    assert optimizer.numbers.tolist() == list(range(len(plans)))
    _, low, high = PREDICTIONS["optimizer"]
    assert low < released.optimizer_predictions(optimizer)[0] < high
