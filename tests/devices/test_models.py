import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch
from botorch import acquisition, fit_gpytorch_mll
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.likelihoods import StudentTLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch.utils.data import DataLoader, TensorDataset

import gpsig
from gpsig.models import ExactPathGP, VariationalPathGP
from tests.devices.problems import (
    CLASSES,
    GROUPS,
    KINDS,
    LABELS,
    MISSING_OUTPUTS,
    OUTPUTS,
    PATHS,
    PROBLEMS,
    RAGGED,
    TABLE,
    TARGETS,
    on,
)
from tests.support.marks import quick_among

pytestmark = pytest.mark.cuda

SHORT_FITS = {"exact": {"steps": 3}, "variational": {"epochs": 1, "batch_size": 18}}


def predictions(model, problem):
    few = problem.first(4)
    rows = model.pack(**few)
    mean, variance = model.predict(**few)
    assert mean.device == variance.device == rows.device == next(model.parameters()).device
    return [mean, variance, *model.predict(**few, observation_noise=True), model.posterior(rows).mean]


def conditioned(model, problem, noise):
    rows = model.pack(**problem.first(4))
    return model.condition_on_observations(rows, model.posterior(rows).mean + 1, noise)


def copies(model, file, device):
    model.save(file)
    return [type(model).load(file).to(device), pickle.loads(pickle.dumps(model))]


@pytest.mark.parametrize("is_made_there", [False, True], ids=["moved", "made there"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", quick_among(PROBLEMS, ["covariates"]))
def test_a_model_is_fitted_asked_conditioned_and_copied(name, kind, is_made_there, assert_same_on_the_card, tmp_path):
    def use(device):
        problem = PROBLEMS[name].on(device) if is_made_there else PROBLEMS[name]
        model = problem.model(kind) if is_made_there else problem.model(kind).to(device)
        model.fit(**SHORT_FITS[kind], verbose=False)
        assert next(model.parameters()).device.type == device
        assert str(model).startswith(type(model).__name__)

        models = [model, deepcopy(model).cpu()]
        if name != "fixed noise" or kind == "exact":
            models.append(conditioned(model, problem, noise=0.01 if name == "fixed noise" else None))
        if name != "function":  # code is not stored
            models += copies(model, tmp_path / "model.pt", device)
        model.load_state_dict({key: value.cpu() for key, value in model.state_dict().items()})
        if kind == "exact" and not name.startswith(("windows", "fade")):  # those need whole paths
            models.append(model.until(0.99 if "times" in name else 2, steps=1, verbose=False))
        results = [part for each in models for part in predictions(each, problem)]
        return [*results, *model.leave_one_out()] if kind == "exact" else results

    assert_same_on_the_card(use)


@pytest.mark.parametrize(
    ("likelihood", "targets"),
    [
        pytest.param("multiclass", LABELS, id="multiclass", marks=pytest.mark.quick),
        pytest.param("bernoulli", TARGETS > 0, id="bernoulli"),
        pytest.param(StudentTLikelihood(), TARGETS, id="student"),
    ],
)
def test_a_checkpoint_is_resumed_on_another_device(likelihood, targets, assert_same_on_the_card, tmp_path):
    def use(device):
        for epochs, place in enumerate([device, "cpu", device], start=1):
            model = VariationalPathGP(RAGGED, targets, likelihood=deepcopy(likelihood), inducing=8, covariates=TABLE)
            model.to(place).fit(epochs=epochs, batch_size=18, checkpoint=tmp_path / f"{device}.pt", verbose=False)
        predict = model.predict_proba if model.classes else model.predict
        return list(predict(RAGGED[:4], covariates=TABLE[:4]))

    assert_same_on_the_card(use)


@pytest.mark.parametrize("are_there", [False, True], ids=["from the host", "from the card"])
def test_streamed_batches(are_there, assert_same_on_the_card):
    def use(device):
        paths, classes, outputs = on(device if are_there else "cpu", [PATHS, CLASSES, OUTPUTS])
        classifier = VariationalPathGP(paths, classes, likelihood="multiclass", inducing=paths[:5]).to(device)
        classifier.fit(DataLoader(TensorDataset(paths, classes), 12, shuffle=True), epochs=1, verbose=False)
        regressor = VariationalPathGP(PATHS, OUTPUTS, inducing=5).to(device)
        regressor.fit_posterior([(paths, outputs)], verbose=False)
        return [classifier.predict_proba(paths[:4]), *regressor.predict(PATHS[:3])]

    assert_same_on_the_card(use)


def test_paths_that_are_padded_in_several_groups(assert_same_on_the_card, monkeypatch):
    monkeypatch.setattr("gpsig.data.paths.FREE_PADDING", 0)
    monkeypatch.setattr("gpsig.kernels.blocks.FREE_PADDING", 0)
    rng = np.random.default_rng(0)
    paths = [rng.normal(size=(400 if k < 2 else 4, 2)).cumsum(0) / 20 for k in range(len(TARGETS))]

    def use(device):
        model = VariationalPathGP(paths, TARGETS, inducing=5).to(device).fit(epochs=1, batch_size=18, verbose=False)
        there = on(device, paths)
        gram = gpsig.signature_gram(there, order=2)
        return [*model.predict(paths), gram, gpsig.signature_kernel(there, there[::-1], order=2)]

    assert_same_on_the_card(use)


@pytest.mark.parametrize("targets", [TARGETS, OUTPUTS], ids=["one output", "three"])
def test_botorchs_acquisition_functions_and_fantasies(targets, assert_same_on_the_card):
    def use(device):
        model = ExactPathGP(PATHS, targets).to(device).fit(steps=1, verbose=False)
        rows = model.pack(PATHS[:6] * 1.1).view(3, 2, -1).requires_grad_()
        first_output = model.subset_output([0])
        improvement = acquisition.LogExpectedImprovement(first_output, 0.0)(rows[:, :1])

        # These draw random numbers, so only what does not depend on the draws is compared.
        noisy_improvement = acquisition.qLogNoisyExpectedImprovement(first_output, model.train_inputs[0])(rows)
        assert torch.autograd.grad(noisy_improvement.sum(), rows)[0].isfinite().all()
        fantasy = model.fantasize(rows.detach(), SobolQMCNormalSampler(torch.Size([2]))).posterior(rows)
        assert fantasy.rsample().device.type == device
        return [improvement, *torch.autograd.grad(improvement.sum(), rows), fantasy.variance]

    assert_same_on_the_card(use)


@pytest.mark.parametrize("targets", [TARGETS, OUTPUTS], ids=["one output", "three"])
def test_gpytorchs_marginal_likelihood(targets, assert_same_on_the_card):
    def use(device):
        model = ExactPathGP(PATHS, targets).to(device).fit(steps=1, verbose=False).train()
        return [ExactMarginalLogLikelihood(model.likelihood, model)(model(*model.train_inputs), model.train_targets)]

    assert_same_on_the_card(use)


def test_botorchs_fit_and_new_training_data(assert_same_on_the_card):
    def use(device):
        model = ExactPathGP(PATHS, TARGETS).to(device)
        likelihood = ExactMarginalLogLikelihood(model.likelihood, model)
        fit_gpytorch_mll(likelihood, optimizer_kwargs={"options": {"maxiter": 2}})
        model.set_train_data(model.pack(PATHS[:20]), on(device, TARGETS[:20]), strict=False)
        return list(model.predict(PATHS[:3]))

    assert_same_on_the_card(use)


@pytest.mark.parametrize("kind", KINDS)
def test_a_conditioned_model_is_moved_between_predictions(kind, assert_same_on_the_card):
    def use(device):
        if kind == "exact":
            model = ExactPathGP(PATHS, MISSING_OUTPUTS, groups=GROUPS)
        else:
            model = VariationalPathGP(PATHS, OUTPUTS, inducing=5).fit(epochs=1, verbose=False)
        model = model.condition_on_observations(model.pack(PATHS[:2] + 1), torch.tensor(OUTPUTS[:2]))
        results = [part for place in ("cpu", device, "cpu", device) for part in model.to(place).predict(PATHS[:3])]
        if kind == "exact":
            results += model.fit(steps=1, verbose=False).predict(PATHS[:3])
        return results

    assert_same_on_the_card(use)
