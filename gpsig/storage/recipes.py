"""The parts that a user gives a model, as names and plain values from which they can be built again.

A recipe gives a module's structure, priors and constraints. Its learned values travel in the model's state, or
beside it. Recipes are stored, so a change to their keys or to the names in `BLUEPRINTS` needs a migration.
"""

import operator
from typing import Any, NamedTuple, TypeAlias

import gpytorch
import torch
from gpytorch import constraints, kernels, likelihoods, means, priors
from torch import Tensor, nn

from gpsig import transforms
from gpsig.gp.constraints import LogInterval, parameter_values, register_prior, set_parameter_values
from gpsig.gp.likelihoods.classes import MulticlassLikelihood
from gpsig.gp.likelihoods.noise import ScaledGaussianLikelihood
from gpsig.gp.priors import MovableLogNormalPrior
from gpsig.kernels import (
    FractionalBrownianKernel,
    FractionalNoiseKernel,
    MaternKernel,
    SignatureKernel,
    TruncatedSignatureKernel,
)
from gpsig.kernels.lifts import FunctionKernel
from gpsig.kernels.views import SumOfViews
from gpsig.transforms.describing import Describing
from gpsig.transforms.features import ChannelScaler, Features, StepClock, Thinning

Recipe: TypeAlias = dict[str, Any]


class NoRecipeError(TypeError):
    """An object holds something that only its own code could build."""


class Blueprint(NamedTuple):
    """How a class is built."""

    cls: type  # a subclass may compute anything, and has no recipe
    keywords: str = ""  # its constructor's; each is read from the attribute of that name, or of the one after "="
    members: str | None = None  # the attribute that holds the constructor's positional arguments, or "self"
    attributes: str = ""  # those to set afterwards


KERNEL = "ard_num_dims active_dims batch_shape"
PATH_KERNEL = "static_kernel channels order transform active_dims backend"
BLUEPRINTS = {
    "scale": Blueprint(kernels.ScaleKernel, "base_kernel batch_shape", attributes="active_dims"),
    "sum": Blueprint(kernels.AdditiveKernel, members="kernels", attributes="active_dims"),
    "product": Blueprint(kernels.ProductKernel, members="kernels", attributes="active_dims"),
    "constant": Blueprint(kernels.ConstantKernel, "active_dims batch_shape"),
    "cosine": Blueprint(kernels.CosineKernel, KERNEL),
    "half-integer matern": Blueprint(kernels.MaternKernel, f"nu {KERNEL}"),
    "linear": Blueprint(kernels.LinearKernel, KERNEL),
    "periodic": Blueprint(kernels.PeriodicKernel, KERNEL),
    "polynomial": Blueprint(kernels.PolynomialKernel, f"power {KERNEL}"),
    "rbf": Blueprint(kernels.RBFKernel, KERNEL),
    "rq": Blueprint(kernels.RQKernel, KERNEL),
    "matern": Blueprint(MaternKernel, f"nu learn_nu {KERNEL}"),
    "fractional motion": Blueprint(FractionalBrownianKernel, "active_dims batch_shape"),
    "fractional noise": Blueprint(FractionalNoiseKernel, "step active_dims batch_shape"),
    "function": Blueprint(FunctionKernel, "function"),
    "signature": Blueprint(SignatureKernel, f"normalize {PATH_KERNEL}"),
    "truncated signature": Blueprint(TruncatedSignatureKernel, f"depth normalize {PATH_KERNEL}"),
    "sum of views": Blueprint(SumOfViews, "names value_channels signature channels transform active_dims"),
    "describing": Blueprint(Describing, "names channels time_channel timed length"),
    "thinning": Blueprint(Thinning, "length"),
    "sequence": Blueprint(nn.Sequential, members="self"),
    "features": Blueprint(Features, members="self", attributes="removes_marks clock_stops_early least_length"),
    "basepoint": Blueprint(transforms.Basepoint),
    "channel scaler": Blueprint(ChannelScaler, "centre scale"),
    "cumulative": Blueprint(transforms.Cumulative, "time_channel", attributes="grid"),
    "fade": Blueprint(transforms.Fade, "half_life time_channel"),
    "lags": Blueprint(transforms.Lags, "lags"),
    "lead-lag": Blueprint(transforms.LeadLag),
    "standardize": Blueprint(transforms.Standardize, attributes="centre scale"),
    "step clock": Blueprint(StepClock),
    "time grid": Blueprint(transforms.TimeGrid, "length duration"),
    "constant mean": Blueprint(means.ConstantMean, "batch_shape"),
    "zero mean": Blueprint(means.ZeroMean),
    "bernoulli": Blueprint(likelihoods.BernoulliLikelihood),
    "beta": Blueprint(likelihoods.BetaLikelihood),
    "fixed noise": Blueprint(
        likelihoods.FixedNoiseGaussianLikelihood, "noise=noise_covar.noise", attributes="second_noise_covar"
    ),
    "gaussian": Blueprint(likelihoods.GaussianLikelihood, attributes="noise_covar"),
    "laplace": Blueprint(likelihoods.LaplaceLikelihood),
    "multiclass": Blueprint(MulticlassLikelihood, "num_classes"),
    "noise": Blueprint(likelihoods.noise_models.HomoskedasticNoise),
    "scaled gaussian": Blueprint(ScaledGaussianLikelihood, "scale", attributes="noise_covar"),
    "student": Blueprint(likelihoods.StudentTLikelihood),
    "gamma prior": Blueprint(priors.GammaPrior, "concentration rate"),
    "half-cauchy prior": Blueprint(priors.HalfCauchyPrior, "scale"),
    "half-normal prior": Blueprint(priors.HalfNormalPrior, "scale"),
    "log-normal prior": Blueprint(priors.LogNormalPrior, "loc scale"),
    "movable log-normal prior": Blueprint(MovableLogNormalPrior, "loc scale"),
    "normal prior": Blueprint(priors.NormalPrior, "loc scale"),
    "smoothed box prior": Blueprint(priors.SmoothedBoxPrior, "a b sigma"),
    "uniform prior": Blueprint(priors.UniformPrior, "a=low b=high"),
    "greater than": Blueprint(constraints.GreaterThan, "lower_bound"),
    "interval": Blueprint(constraints.Interval, "lower_bound upper_bound"),
    "less than": Blueprint(constraints.LessThan, "upper_bound"),
    "log interval": Blueprint(LogInterval, "lower_bound upper_bound"),
    "positive": Blueprint(constraints.Positive),
}
NAMES = {blueprint.cls: name for name, blueprint in BLUEPRINTS.items()}

# The ways in which a constraint maps raw values, as its constructor's keywords.
MAPPINGS: dict[str, dict[str, Any]] = {
    "usual": {},
    "none": {"transform": None},
    "exponential": {"transform": torch.exp, "inv_transform": torch.log},
}
RAW_VALUES_TRIED = (-1.0, 0.5, 2.0)


def write_recipe(part: object) -> Any:
    """A recipe for a module, or a `NoRecipeError` if a part of it is not in `BLUEPRINTS`. A plain value is its own."""
    return _write(part, {})


def follow_recipe(recipe: Any) -> Any:
    """Undo `write_recipe`. The parameters have their starting values."""
    return _build(recipe, {})


def store_kernel(kernel: object) -> dict[str, Any] | None:
    """A static kernel's recipe and its parameters' values, or None if only the user's own code could build it."""
    try:
        return {"recipe": write_recipe(kernel), "values": parameter_values(kernel)}
    except NoRecipeError:
        return None


def restore_kernel(stored: dict[str, Any]) -> kernels.Kernel:
    """Undo `store_kernel`, in float64."""
    kernel = follow_recipe(stored["recipe"]).double()
    set_parameter_values(kernel, stored["values"])
    return kernel


def _write(part: Any, numbers: dict[int, int]) -> Any:
    """`numbers` holds those of the modules met so far, by their ids, since one may serve in two places."""
    if isinstance(part, Tensor):
        return part.detach().cpu()
    if isinstance(part, list | tuple):
        return [_write(item, numbers) for item in part]
    if isinstance(part, bool | int | float | str | None):
        return part
    if id(part) in numbers:
        return {"number": numbers[id(part)]}
    if type(part) not in NAMES:
        raise NoRecipeError(getattr(part, "__name__", type(part).__name__))
    numbers[id(part)] = len(numbers)
    return _write_module(part, numbers)


def _write_module(module: Any, numbers: dict[int, int]) -> Recipe:
    def read(names: str) -> Recipe:
        pairs = (name.partition("=") for name in names.split())
        return {key: _write(operator.attrgetter(source or key)(module), numbers) for key, _, source in pairs}

    blueprint = BLUEPRINTS[NAMES[type(module)]]
    members = []
    if blueprint.members is not None:
        members = list(module if blueprint.members == "self" else getattr(module, blueprint.members))
    recipe = {
        "number": numbers[id(module)],
        "name": NAMES[type(module)],
        "members": _write(members, numbers),
        "keywords": read(blueprint.keywords),
        "attributes": read(blueprint.attributes),
    }
    if isinstance(module, constraints.Interval):
        recipe["mapping"] = _mapping_of(module, recipe["keywords"])
    elif isinstance(module, gpytorch.Module) and not isinstance(module, priors.Prior):
        recipe["constraints"] = {
            name: _write(child, numbers) for name, child in module.named_children() if name.endswith("_constraint")
        }
        recipe["priors"] = {
            name: [_write(prior, numbers), _quantity_of(module, name, value_of(module))]
            for name, owner, prior, value_of, _ in module.named_priors()
            if owner is module
        }
    return recipe


def _build(recipe: Any, built: dict[int, Any]) -> Any:
    """`built` holds the modules made so far, by their numbers."""
    if isinstance(recipe, list):
        return [_build(item, built) for item in recipe]
    if not isinstance(recipe, dict):
        return recipe
    if "name" in recipe:
        built[recipe["number"]] = _build_module(recipe, built)
    return built[recipe["number"]]


def _build_module(recipe: Recipe, built: dict[int, Any]) -> Any:
    blueprint = BLUEPRINTS[recipe["name"]]
    members = _build(recipe["members"], built)
    keywords = {name: _build(value, built) for name, value in recipe["keywords"].items()}
    # Constructors expect these in other forms than their modules keep.
    if keywords.get("ard_num_dims", 1) is None:
        del keywords["ard_num_dims"]
    if "batch_shape" in keywords:
        keywords["batch_shape"] = torch.Size(keywords["batch_shape"])
    if keywords.get("active_dims") is not None:
        keywords["active_dims"] = keywords["active_dims"].tolist()
    module = blueprint.cls(*members, **keywords, **MAPPINGS[recipe.get("mapping", "usual")])
    for name in blueprint.attributes.split():
        setattr(module, name, _build(recipe["attributes"][name], built))
    for name, constraint in recipe.get("constraints", {}).items():
        module.register_constraint(name.removesuffix("_constraint"), _build(constraint, built))
    for name, (prior, quantity) in recipe.get("priors", {}).items():
        register_prior(module, name, _build(prior, built), quantity)
    return module


def _mapping_of(constraint: constraints.Interval, bounds: Recipe) -> str:
    """The name in `MAPPINGS` of the one that a constraint has, which it does not say."""
    raw = torch.tensor(RAW_VALUES_TRIED).view(-1, *[1] * constraint.lower_bound.ndim).to(constraint.lower_bound)
    for name, keywords in MAPPINGS.items():
        if torch.allclose(type(constraint)(**bounds, **keywords).to(raw).transform(raw), constraint.transform(raw)):
            return name
    raise NoRecipeError(f"the transform of {constraint}")


def _quantity_of(module: nn.Module, prior_name: str, value: Tensor) -> str:
    """The attribute that a prior is on, which GPyTorch keeps only as a function."""
    for name in (prior_name.removesuffix("_prior"), "constant"):
        if isinstance(getattr(module, name, None), Tensor) and torch.equal(getattr(module, name), value):
            return name
    raise NoRecipeError(f"the prior {prior_name}")
