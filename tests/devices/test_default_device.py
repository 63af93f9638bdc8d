"""Where things go when a card is Torch's default device: arrays go to it, and tensors stay where they are."""

import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel

import gpsig
from tests.devices.problems import KINDS, PATHS, PROBLEMS

pytestmark = [pytest.mark.cuda, pytest.mark.quick]


@pytest.fixture(autouse=True)
def card_as_default():
    torch.set_default_device("cuda")
    yield
    torch.set_default_device(None)


def test_packed_arrays_meet_a_new_kernel_on_the_card():
    kernel = ScaleKernel(gpsig.TruncatedSignatureKernel(RBFKernel(), channels=2))
    gram = kernel(gpsig.pack(PATHS[:3])).to_dense()
    assert gram.is_cuda
    torch.testing.assert_close(gram.diagonal(), kernel.outputscale.to(gram).expand(3))


def test_packed_tensors_stay_on_the_cpu():
    assert gpsig.pack(torch.from_numpy(PATHS)).is_cpu


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_of_arrays_is_made_and_loaded_on_the_card(kind, tmp_path):
    model = PROBLEMS["covariates"].model(kind)
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers(), *model.train_inputs))
    model.save(tmp_path / "model.pt")
    loaded = KINDS[kind].load(tmp_path / "model.pt")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["ragged, times", "numeric covariates, outputs", "windows", "matern"])
def test_a_model_of_tensors_on_the_cpu_works_there(name, kind):
    def predict():
        problem = PROBLEMS[name].on("cpu")
        model = problem.model(kind).fit(**{"steps" if kind == "exact" else "epochs": 1}, verbose=False)
        return model.predict(**problem.first(4))

    found = predict()
    torch.set_default_device(None)
    torch.testing.assert_close(found, predict())
