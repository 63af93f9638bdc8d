"""gpsig under Torch's compiler, its tracer and its function transforms, twice differentiated, and in threads."""

import io
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import gpytorch
import numpy as np
import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.sampling import IIDNormalSampler
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import func
from torch.testing import assert_close

import gpsig
from gpsig.models import ExactPathGP, VariationalPathGP

PATHS = torch.tensor(np.random.default_rng(0).normal(size=(12, 5, 2))).cumsum(1) / 3
ROWS = gpsig.pack(PATHS)
ENDS = PATHS[:, -1]


class Holder(torch.nn.Module):
    def __init__(self, part, call):
        super().__init__()
        self.part = part.eval()
        self.call = call

    def forward(self, rows):
        return self.call(self.part, 2 * rows).sin()


HOLDERS = {
    "exact": lambda: Holder(ExactPathGP(PATHS, ENDS[:, 0]), lambda model, rows: model(rows).variance),
    "variational": lambda: Holder(
        VariationalPathGP(PATHS, ENDS[:, 0], views=["path"]), lambda model, rows: model.posterior(rows).variance
    ),
    "kernel": lambda: Holder(gpsig.default_kernel(PATHS), lambda kernel, rows: kernel(rows).to_dense()),
    "function": lambda: Holder(
        RBFKernel().double(), lambda lift, rows: gpsig.signature_gram(gpsig.unpack(rows, 2), None, lift, order=2)
    ),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_compiling_changes_nothing(name):
    module = HOLDERS[name]()
    compiled = torch.compile(module, backend="eager")
    for rows in (ROWS[:3].clone().requires_grad_(), ROWS[3:7].clone().requires_grad_()):
        values, expected = compiled(rows), module(rows)
        assert_close(values, expected)
        assert_close(*(torch.autograd.grad(each.sum(), rows) for each in (values, expected)))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this Torch has no tracer")
@pytest.mark.parametrize("name", HOLDERS)
def test_tracing_is_refused(name):
    with pytest.raises(RuntimeError, match="trace cannot record"):
        torch.jit.trace(HOLDERS[name](), ROWS[:3])


@pytest.mark.parametrize("function", [gpsig.signature_kernel, gpsig.signature_gram, gpsig.signature_mmd])
def test_grad_and_vmap_of_the_kernel_functions(function):
    def total(x, y):
        return function(x, y, order=2).sum()

    xs, y = PATHS[:9].view(3, 3, 5, 2), PATHS[9:]
    slopes, values = func.vmap(func.grad_and_value(total, argnums=(0, 1)), in_dims=(0, None))(xs, y)
    for member, x in enumerate(xs):
        assert_close(values[member], total(x, y))
        assert_close(tuple(each[member] for each in slopes), torch.autograd.functional.jacobian(total, (x, y)))


def test_grad_in_a_lifts_parameters_and_twice_in_a_list_of_paths():
    module = HOLDERS["function"]()
    found = func.grad(lambda values: func.functional_call(module, values, ROWS).sum())(dict(module.named_parameters()))
    assert_close(tuple(found.values()), torch.autograd.grad(module(ROWS).sum(), list(module.parameters())))

    def total(path):
        return gpsig.signature_gram([path, PATHS[1, :3]], order=2, backend="torch").sum()

    assert_close(func.jacrev(func.grad(total))(PATHS[0]), torch.autograd.functional.hessian(total, PATHS[0]))


@pytest.mark.parametrize("targets", [ENDS[:, 0], ENDS])
def test_the_marginal_likelihoods_second_derivative(targets):
    kernel = gpsig.SignatureKernel(RBFKernel(), channels=2, order=2, backend="torch")
    model = ExactPathGP(PATHS, targets, covar_module=ScaleKernel(kernel)).train()
    raw = kernel.static_kernel.raw_lengthscale

    def slopes(shift):
        raw.data.fill_(shift)
        value = ExactMarginalLogLikelihood(model.likelihood, model)(model(*model.train_inputs), model.train_targets)
        return torch.autograd.grad(value, [raw, model.likelihood.raw_noise], create_graph=True)

    expected = [(high - low).sum() / 2e-5 for high, low in zip(slopes(1e-5), slopes(-1e-5), strict=True)]
    found = [torch.autograd.grad(slope.sum(), raw, retain_graph=True)[0].sum() for slope in slopes(0)]
    assert_close(found, expected, rtol=1e-5, atol=1e-8)


def test_predictions_change_no_setting_of_the_process_even_for_a_moment(monkeypatch):
    class Stock(gpytorch.models.ExactGP):
        def forward(self, rows):
            return gpytorch.distributions.MultivariateNormal(0 * rows[:, 0], self.covar_module(rows))

    def predict(shift):
        stock = Stock(ROWS, ENDS[:, 0], gpytorch.likelihoods.GaussianLikelihood())
        stock.covar_module = gpsig.SignatureKernel(RBFKernel(), channels=2, order=2)
        joint = own(ROWS + shift)
        joint[:3].log_prob(joint[:3].rsample())
        own.fantasize(ROWS[:1], IIDNormalSampler(torch.Size([2])))
        return stock.double().eval()(ROWS + shift).variance

    own = ExactPathGP(PATHS, ENDS, views=["path"]).eval()
    settings = gpytorch.settings
    for setting in (settings.fast_pred_var, settings.max_cholesky_size, settings.fast_computations):
        monkeypatch.setattr(setting, "__enter__", lambda _: pytest.fail("a setting was changed"))
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(predict, [0.1, 0.2])), [predict(0.1), predict(0.2)])


def test_the_default_kernel_reads_only_its_own_columns():
    rows = torch.cat([torch.rand(12, 1), ROWS, torch.rand(12, 2)], 1)
    expected = gpsig.default_kernel(PATHS)(ROWS).to_dense()
    for kernel in (gpsig.default_kernel(PATHS, range(1, 11)), gpsig.default_kernel(rows, range(1, 11), channels=2)):
        assert_close(kernel(rows).to_dense(), expected)
        assert_close((kernel * RBFKernel(active_dims=[0]).double())(rows, diag=True), expected.diagonal())
    with pytest.raises(ValueError, match="9 columns"):
        gpsig.default_kernel(PATHS, active_dims=range(9))


@pytest.mark.parametrize("length", [3, 8])
def test_botorch_joins_candidates_of_any_length_to_the_training_rows(length):
    model = ExactPathGP(PATHS, ENDS[:, 0]).eval()
    candidates = torch.randn(4, length, 2, dtype=torch.float64)
    rows = model.pack(candidates)
    joined = torch.cat([model.train_inputs[0], rows])
    assert_close(model(joined).mean, torch.cat([model.predict(PATHS)[0], model.predict(candidates)[0]]))
    assert qLogNoisyExpectedImprovement(model, model.train_inputs[0])(rows[:, None]).isfinite().all()
    torch.save(deepcopy(rows[:2]), file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())), rows[:2])
