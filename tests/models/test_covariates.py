"""Covariates, and rows that mix a path with other columns."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.optim import optimize_acqf_mixed
from gpytorch.kernels import RBFKernel, ScaleKernel
from scipy.integrate import cumulative_trapezoid
from scipy.spatial.distance import cdist
from scipy.stats import zscore
from sklearn.metrics import r2_score
from torch.testing import assert_close

from gpsig import SignatureKernel, pack
from gpsig.models import ExactPathGP, VariationalPathGP

rng = np.random.default_rng(0)
PATHS = [rng.normal(size=(length, 2)).cumsum(0) for length in rng.integers(3, 7, size=130)]
FACTS = pd.DataFrame({"strain": rng.choice(list("ABC"), 130), "dose": rng.uniform(1000, 3000, 130)})
RISE = np.array([path[-1, 0] - path[0, 0] for path in PATHS])
Y = RISE * FACTS["strain"].map({"A": 1, "B": -1, "C": 0.3}).to_numpy() + FACTS["dose"].to_numpy() / 500
each_model = pytest.mark.parametrize("make", [ExactPathGP, VariationalPathGP])


def ready(make, count=20, targets=Y, covariates=FACTS):
    model = make(PATHS[:count], targets[:count], covariates=covariates[:count])
    return model.fit_posterior(verbose=False) if make is VariationalPathGP else model.eval()


def test_the_kernel_is_its_formula():
    model = ready(ExactPathGP)
    kernel = model.covar_module.base_kernel
    kernel.lengthscale = torch.tensor([0.7, 1.3])
    kernel.raw_weight.data = torch.tensor(0.3).double().logit()
    strains = pd.get_dummies(FACTS["strain"][:20]).to_numpy()
    dose = zscore(FACTS["dose"][:20])
    points = np.c_[strains / 0.7, dose / 1.3]
    r = torch.tensor(np.exp(-cdist(points, points, "sqeuclidean") / 2))
    plain = ExactPathGP(PATHS[:20], Y[:20]).covar_module.base_kernel
    totals = []
    for path, constants in zip(PATHS, np.c_[dose, 2 * (strains - 1 / 3)], strict=False):
        *values, times = plain.transform(torch.tensor(path))[plain.transform[-1].header :].numpy().T
        integrals = cumulative_trapezoid(values, times, initial=0).T
        totals.append(np.c_[integrals, times, np.outer(times - times[0], constants)] / kernel.totals.scale.numpy())
    rows = model.train_inputs[0]
    s = plain(pack(PATHS[:20])).to_dense()
    normalised = s / s.diagonal().outer(s.diagonal()).sqrt()
    lines = torch.tensor(np.c_[dose, 2 * (strains - 1 / 3)])
    expected = 0.3 * (s + normalised * r) / 2 + 0.7 * kernel.on_totals(pack(totals)).to_dense() + 0.05 * lines @ lines.T
    assert_close(kernel(rows).to_dense(), expected, rtol=0, atol=1e-6)
    assert_close(kernel(rows, rows.roll(-1, 0), diag=True)[:-1], expected.diagonal(1), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "fit",
    [
        lambda *data, **facts: ExactPathGP(*data, **facts).fit(steps=25, verbose=False),
        lambda *data, **facts: VariationalPathGP(*data, inducing=50, **facts).fit(epochs=150, verbose=False),
    ],
    ids=["exact", "variational"],
)
def test_a_strain_that_turns_a_paths_effect_round_is_learned(fit):
    model = fit(PATHS[:100], Y[:100], covariates=FACTS[:100])
    assert r2_score(Y[100:], model.predict(PATHS[100:], covariates=FACTS[100:])[0]) > 0.8


def test_classes_that_only_a_category_decides_from_streamed_batches():
    labels = (FACTS["strain"] == "A").to_numpy()
    model = VariationalPathGP(PATHS[:50], labels[:50], covariates=FACTS[:50], likelihood="bernoulli", inducing=12)
    model.fit(
        [(PATHS[i : i + 50], labels[i : i + 50], None, FACTS[i : i + 50]) for i in (0, 50)], epochs=8, verbose=False
    )
    assert model.predict_proba(PATHS[100:], covariates=FACTS[100:]).argmax(1).tolist() == labels[100:].tolist()
    assert set(model.variational_strategy.inducing_points[:, -2].tolist()) == {0, 1, 2}


@each_model
def test_every_route_gives_one_answer_whatever_the_units_and_the_order(make):
    model = ready(make)
    paths, facts = [*PATHS[-4:], np.ones((9, 2))], FACTS[-5:]
    mean, variance = model.predict(paths, covariates=facts)
    assert_close(model(paths, covariates=facts).variance, variance)
    assert_close(model.posterior(paths, covariates=facts.iloc[:, ::-1]).mean[:, 0], mean)
    assert_close(model.posterior(model.pack(paths, covariates=facts)[:, None]).mean.flatten(), mean)
    assert_close(model.predict(paths[:1], covariates=facts[:1].to_numpy())[0], mean[:1])
    assert_close(model.predict(model.pack(paths[:2], covariates=facts[:2]))[0], mean[:2])
    assert_close(model.predict(paths[:1], covariates=facts.iloc[0])[0], mean[:1])
    other = pd.DataFrame(
        {"dose": FACTS["dose"] * 1e-9 + 1e-3, "strain": FACTS["strain"].map(dict(zip("ABC", "zxy", strict=True)))}
    )
    assert_close(ready(make, covariates=other).predict(paths, covariates=other[-5:])[0], mean, rtol=0, atol=1e-6)


def test_conditioning_on_a_longer_path_equals_training_on_it():
    model = ready(ExactPathGP)
    longer = [np.concatenate(PATHS[20:23])]
    told = model.condition_on_observations(longer, [3.0], covariates=FACTS[20:21])
    assert_close(told.train_inputs[0], model.pack(PATHS[:20] + longer, covariates=FACTS[:21]))
    later = (PATHS[-3:], FACTS[-3:])
    expected = told.predict(later[0], covariates=later[1])
    assert_close(told.train().eval().predict(later[0], covariates=later[1]), expected)


def test_botorch_chooses_the_covariates_too():
    model = ready(ExactPathGP, count=8)
    rows = model.train_inputs[0]
    acquisition = qLogNoisyExpectedImprovement(model, rows)
    choices = [{rows.shape[1] - 2: float(code)} for code in range(3)]
    best, _ = optimize_acqf_mixed(
        acquisition, torch.stack(rows.aminmax(dim=0)), 1, 1, choices, raw_samples=4, options={"maxiter": 3}
    )
    assert best.shape == (1, rows.shape[1]) and best[0, -2].item() in (0, 1, 2)


@each_model
def test_covariates_that_are_forgotten_or_cannot_be_used(make):
    model = ready(make)
    with pytest.raises(ValueError, match="Pass covariates="):
        model.predict(PATHS[:2])
    with pytest.raises(ValueError, match="Pass covariates="):
        model.posterior(torch.ones(2, 5, 2))
    with pytest.raises(ValueError, match="Pass covariates="):
        model.posterior(pack(PATHS[:20]))
    for code in 0.5, 3, -1:
        with pytest.raises(ValueError, match="whole numbers from 0 to 2"):
            model.posterior(model.train_inputs[0].index_fill(1, torch.tensor([12]), code))
    with pytest.raises(ValueError, match="would read as part of the path"):
        make(PATHS, Y, covariates=FACTS, covar_module=SignatureKernel(RBFKernel(), channels=2))


UNIX_TIME = 1.7e9


@each_model
@pytest.mark.parametrize("far", ["The covariate 'dose'", "Channel 1 of the paths", "Column 0 of the targets"])
def test_float32_is_refused_where_it_would_blur_the_data(make, far):
    paths = [path + np.array([0, UNIX_TIME * ("paths" in far)]) for path in PATHS[:20]]
    facts = FACTS[:20].assign(dose=FACTS["dose"] + UNIX_TIME * ("dose" in far))
    model = make(paths, Y[:20] + UNIX_TIME * ("targets" in far), covariates=facts)
    before = model.predict(paths, covariates=facts)
    with pytest.raises(ValueError, match=f"{far} varies by .* Subtract that offset"):
        model.float()
    assert_close(model.predict(paths, covariates=facts), before, rtol=0, atol=0)


@each_model
def test_float32_keeps_dates_that_span_years_and_a_constant(make):
    facts = FACTS.assign(dose=UNIX_TIME + 1e5 * FACTS["dose"], site=UNIX_TIME)
    model = ready(make, covariates=facts)
    before = model.predict(PATHS[-5:], covariates=facts[-5:])[0]
    assert_close(model.float().predict(PATHS[-5:], covariates=facts[-5:])[0], before.float(), rtol=0, atol=1e-3)


def mixed_kernel():
    on_path = SignatureKernel(RBFKernel(), channels=2, order=2, active_dims=range(12))
    return ScaleKernel(on_path * RBFKernel(active_dims=[12]))


@each_model
def test_rows_that_mix_a_path_with_another_column(make):
    dose = FACTS[["dose"]].to_numpy() / 1000
    rows = torch.cat([pack(PATHS) / 3, torch.tensor(dose)], dim=1)
    kernel = mixed_kernel().double()
    gram = kernel(rows[:25]).to_dense().detach()
    targets = torch.tensor(Y[:20])
    weights = torch.linalg.solve(gram[:20, :20] + 0.05 * torch.eye(20), targets - targets.mean())
    expected = targets.mean() + gram[20:, :20] @ weights

    def solved(model):
        return model.fit_posterior(verbose=False) if make is VariationalPathGP else model.eval()

    for options in {"channels": 2}, {}:
        model = solved(make(rows[:20], targets, covar_module=mixed_kernel(), **options))
        assert_close(model.predict(rows[20:25].numpy())[0], expected, rtol=0, atol=1e-3)
        assert_close(model.posterior(rows[20:25]).mean[:, 0], expected, rtol=0, atol=1e-3)
        with pytest.raises(ValueError, match="rows have 13 columns, but these have 11"):
            model.predict(rows[:2, 2:])
        with pytest.raises(ValueError, match="holds NaN"):
            model.predict(rows[:2].index_fill(1, torch.tensor([12]), torch.nan))
    apart = solved(make(rows[:20, :12], targets, channels=2, covariates=dose[:20], covar_module=mixed_kernel()))
    assert_close(apart.predict(rows[20:25, :12], covariates=dose[20:25])[0], expected, rtol=0, atol=1e-3)
