"""Whole models in files, and states that are loaded over other columns or data."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.models import ModelListGP
from botorch.models.transforms import Normalize
from gpytorch import constraints, kernels, likelihoods, means, priors
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import nn
from torch.testing import assert_close

import gpsig
from gpsig import transforms
from gpsig.models import ExactPathGP, VariationalPathGP
from gpsig.storage import recipes
from gpsig.storage.migrations import current_version
from gpsig.storage.migrations.state import RECORD
from tests.support import stored_models

pytestmark = pytest.mark.usefixtures("hasty")

rng = np.random.default_rng(0)
PATHS = rng.normal(size=(14, 5, 2)).cumsum(1).round()
Y = PATHS[:, -1, 0] + rng.normal(size=14)
NEW = PATHS[:3, ::-1] / 2
FRAMES = [pd.DataFrame(path, columns=["u", "v"]) for path in PATHS]


def fitted(make, *data, **options):
    model = make(*(data or (PATHS, Y)), **options)
    return model.fit(verbose=False, **{"steps" if make is ExactPathGP else "epochs": 2})


def reloaded(model, folder, **parts):
    model.save(folder / "model.pt")
    return type(model).load(folder / "model.pt", **parts)


def tied():
    shared = kernels.RBFKernel(lengthscale_constraint=constraints.Interval(0.1, 9.0))
    return shared * kernels.PeriodicKernel(period_length_prior=priors.UniformPrior(0.1, 5.0)) + shared


OPTIONS = {
    "default": dict,
    "lift": lambda: {"static_kernel": kernels.MaternKernel(2.5, ard_num_dims=2) + kernels.PolynomialKernel(2)},
    "tied": lambda: {"static_kernel": tied(), "order": 3, "standardize": False},
    "transforms": lambda: {
        "transform": nn.Sequential(transforms.Cumulative(length=5), transforms.LeadLag(), transforms.Basepoint())
    },
    "default_kernel": lambda: {"covar_module": gpsig.default_kernel(PATHS, static_kernel=kernels.RQKernel())},
    "columns": lambda: {
        "covar_module": gpsig.SignatureKernel(gpsig.MaternKernel(1.2), channels=2, active_dims=range(8))
        * kernels.ScaleKernel(kernels.RBFKernel(active_dims=[9]), outputscale_prior=priors.HalfCauchyPrior(2.0)),
        "mean_module": means.ConstantMean(constant_prior=priors.NormalPrior(0.0, 2.0)),
    },
    "noise": lambda: {
        "likelihood": likelihoods.GaussianLikelihood(
            noise_prior=priors.LogNormalPrior(-1.0, 0.5),
            noise_constraint=constraints.GreaterThan(0.01, transform=None, initial_value=1.0),
        )
    },
    "fixed noise": lambda: {
        "likelihood": likelihoods.FixedNoiseGaussianLikelihood(torch.linspace(0.1, 1, 14), learn_additional_noise=True)
    },
}


@pytest.mark.parametrize("make", [ExactPathGP, VariationalPathGP])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_loaded_model_predicts_and_goes_on_fitting_as_the_saved_one(make, name, tmp_path):
    model = fitted(make, **OPTIONS[name]())
    model.mean_module.requires_grad_(False)
    twin = reloaded(model, tmp_path)
    assert_close(twin.predict(NEW), model.predict(NEW), rtol=0, atol=0)
    for each in model, twin:
        each.fit(verbose=False, **{"steps" if make is ExactPathGP else "epochs": 2})
    assert_close(twin.predict(NEW, observation_noise=True), model.predict(NEW, observation_noise=True))


@pytest.mark.parametrize("name", ["noise", "columns", "tied"])
def test_priors_are_kept(name, tmp_path):
    model = fitted(ExactPathGP, **OPTIONS[name]())
    pair = (model.train(), reloaded(model, tmp_path))
    assert_close(
        *(ExactMarginalLogLikelihood(m.likelihood, m)(m(*m.train_inputs), m.train_targets) for m in pair),
        rtol=0,
        atol=1e-6,
    )


@pytest.mark.parametrize("likelihood", ["Bernoulli", "StudentT", "Laplace", "Beta"])
def test_other_likelihoods(likelihood, tmp_path):
    targets = {"Bernoulli": Y > 0, "Beta": 1 / (1 + np.exp(Y))}.get(likelihood, Y)
    model = fitted(VariationalPathGP, PATHS, targets, likelihood=getattr(likelihoods, f"{likelihood}Likelihood")())
    assert_close(reloaded(model, tmp_path).predict(NEW), model.predict(NEW))


def test_every_kind_of_part_has_the_attributes_that_its_recipe_reads():
    parts = [
        kernels.ConstantKernel() + kernels.CosineKernel() + gpsig.FractionalBrownianKernel(0.3),
        gpsig.FractionalNoiseKernel(0.3, step=2.0, hurst_prior=priors.SmoothedBoxPrior(0.1, 0.9)),
        kernels.LinearKernel(variance_prior=priors.HalfNormalPrior(2.0), variance_constraint=constraints.LessThan(3.0)),
    ]
    points = torch.linspace(1, 2, 4)[:, None]
    for part in parts:
        twin = recipes.follow_recipe(recipes.write_recipe(part))
        twin.load_state_dict(part.state_dict())
        assert_close(twin(points).to_dense(), part(points).to_dense())


@pytest.mark.parametrize("make", [ExactPathGP, VariationalPathGP])
def test_names_dates_dtype_and_later_observations_are_kept(make, tmp_path):
    dates = pd.date_range("2020", periods=5, freq="h")
    targets = pd.DataFrame({"a": Y, "b": np.where(Y > 0, -Y, np.nan)})
    model = fitted(make, FRAMES, targets, times=dates)
    rows = model.pack(FRAMES[:2], times=dates) / 2
    model = model.condition_on_observations(rows, targets[["b", "a"]][:2], noise=0.1).float()
    twin = reloaded(model, tmp_path)
    swapped = [frame[["v", "u"]] for frame in FRAMES]
    assert_close(twin.predict(swapped, times=dates), model.predict(FRAMES, times=dates))
    assert twin.target_names == ["a", "b"]


def test_a_model_of_running_paths_still_cuts_them(tmp_path):
    paths = PATHS.copy()
    paths[:, 1:3, 0] = np.nan
    model = ExactPathGP(paths, Y[:, None])
    early = reloaded(reloaded(model, tmp_path).until(2, steps=2, verbose=False), tmp_path)
    assert_close(early.predict(paths), model.until(2, steps=2, verbose=False).predict(paths[:, :3]))


def linear(first, second):
    return first @ second.mT


def test_the_users_own_code_is_given_again(tmp_path):
    model = fitted(ExactPathGP, transform=nn.Linear(2, 3), static_kernel=linear)
    before = torch.get_rng_state()
    model.save(tmp_path / "model.pt")
    assert torch.equal(before, torch.get_rng_state())
    twin = reloaded(model, tmp_path, transform=nn.Linear(2, 3), static_kernel=linear)
    assert_close(twin.predict(NEW), model.predict(NEW))
    for parts, message in [
        ({"static_kernel": linear}, r"transform=Linear\(in_features=2, out_features=3\), whose code"),
        ({"static_kernel": linear, "transform": nn.Tanh()}, r"not Tanh\(\)"),
        ({"mean_module": means.ZeroMean()}, "Leave out mean_module="),
    ]:
        with pytest.raises(ValueError, match=message):
            ExactPathGP.load(tmp_path / "model.pt", **parts)
    with pytest.raises(ValueError, match="exact model, not"):
        VariationalPathGP.load(tmp_path / "model.pt")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "mean_module", means.ZeroMean()),
        lambda model: setattr(model.covar_module.base_kernel.signature, "order", 3),
        lambda model: model.covar_module.register_constraint("raw_outputscale", constraints.Positive()),
        lambda model: setattr(model, "input_transform", Normalize(10)),
    ],
)
def test_a_model_that_would_not_load_whole_is_not_saved(change, tmp_path):
    model = ExactPathGP(PATHS, Y)
    change(model)
    with pytest.raises(ValueError, match="state_dict"):
        model.save(tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("kind", "model_class"), [("exact", ExactPathGP), ("variational", VariationalPathGP)])
def test_the_stored_samples(kind, model_class, tmp_path):
    for version in range(1, current_version(f"{kind} model") + 1):
        file = stored_models.sample(kind, version)
        assert_close(stored_models.predictions(model_class.load(file)), torch.load(file.with_suffix(".predictions.pt")))
    getattr(stored_models, kind)().save(tmp_path / "new.pt")
    new, stored = (torch.load(each)["content"] for each in (tmp_path / "new.pt", file))
    assert new.keys() == stored.keys()
    assert all(new[part].keys() == stored[part].keys() for part in ("format", "options", "data", "state"))


@pytest.mark.parametrize("make", [ExactPathGP, VariationalPathGP])
def test_a_state_is_refused_over_other_columns(make):
    strains = list("AB") * 7
    state = fitted(make, FRAMES, Y, covariates=strains).state_dict()
    for paths, options, message in [
        ([frame[["v", "u"]] for frame in FRAMES], {"covariates": strains}, r"columns were \['u', 'v'\]"),
        (FRAMES, {"covariates": list("BC") * 7}, "the categories were"),
        (FRAMES, {"covariates": strains, "times": np.arange(5)}, "the times were absent"),
        (FRAMES, {"covariates": strains, "order": 4}, "the order and the depth were 2 and None"),
    ]:
        model = make(paths, Y, **options)
        before = {name: value.clone() for name, value in model.state_dict().items()}
        with pytest.raises(ValueError, match=message):
            model.load_state_dict(state)
        assert_close(dict(model.state_dict()), before)


def test_a_state_is_refused_over_other_classes():
    state = VariationalPathGP(PATHS, Y > 0, likelihood="bernoulli").state_dict()
    with pytest.raises(ValueError, match="the classes were"):
        VariationalPathGP(PATHS, Y > 0, likelihood="bernoulli", classes=[True, False]).load_state_dict(state)


def test_a_state_is_refused_over_other_data_unless_that_begins_with_its_own():
    model = fitted(ExactPathGP, PATHS[:10], Y[:10])
    state = model.state_dict()
    others = [(PATHS[4:], Y[4:]), (PATHS[:9], Y[:9]), (PATHS[:10], Y[9::-1]), (PATHS[:10, :, ::-1], Y[:10])]
    for data in others:
        other = ExactPathGP(*data)
        with pytest.raises(ValueError, match="had observed 10 paths"):
            other.load_state_dict(state)
        with pytest.raises(ValueError, match="had observed 10 paths"):
            nn.Module.load_state_dict(ModelListGP(other), ModelListGP(model).state_dict())
        other.load_state_dict(state, strict=False)
        assert_close(other.likelihood.noise, model.likelihood.noise)

    shuffled = ExactPathGP(PATHS[9::-1], Y[9::-1]).float()
    shuffled.load_state_dict(state)
    assert_close(shuffled.predict(NEW)[0].double(), model.predict(NEW)[0], rtol=0, atol=1e-3)
    longer = ExactPathGP(PATHS, Y)
    longer.load_state_dict(state)
    assert_close(longer.predict(NEW), model.condition_on_observations(PATHS[10:], Y[10:]).predict(NEW))


def test_a_state_with_no_record_keeps_the_clock_that_stops_at_the_last_change(tmp_path):
    state = {name: value for name, value in fitted(ExactPathGP).state_dict().items() if name not in RECORD}
    model = ExactPathGP(PATHS, Y)
    model.load_state_dict(state)
    held = np.r_[PATHS[0], PATHS[0, -1:]]
    for each in model, reloaded(model, tmp_path):
        assert_close(each.predict([held]), each.predict([PATHS[0]]))
    assert not torch.allclose(*(fitted(ExactPathGP).predict([path])[0] for path in (held, PATHS[0])))
