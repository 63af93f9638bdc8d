"""The parts of the estimators' stored format, each as named tensors, numbers and text, and back.

A change to any key needs a step in `gpsig.storage.migrations.estimator`. For what was learned, raising `RECIPE` does
instead, since a file of another recipe is fitted again.
"""

from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral
from typing import Any, TypeAlias

import torch
from gpytorch.kernels import Kernel

from gpsig.data.ragged import RaggedPaths
from gpsig.data.scaling import Moments
from gpsig.estimators.covariate_kernel import CovariateKernel
from gpsig.estimators.familiarity import Familiarity
from gpsig.estimators.fitted import Fitted, Prior
from gpsig.estimators.kernel import SumOfViews, ViewKernel
from gpsig.estimators.last_point import LastPointTerm
from gpsig.estimators.mixture import Noises
from gpsig.estimators.observations import Observations
from gpsig.estimators.posterior import Factor, Posterior
from gpsig.estimators.predictor import AnyReadout, Predictor
from gpsig.estimators.training import Settings
from gpsig.estimators.training_set import TrainingSet
from gpsig.gp.constraints import parameter_values, set_parameter_values
from gpsig.kernels.lifts import StaticKernel
from gpsig.storage.descriptions import describe, rebuild
from gpsig.storage.files import FileName
from gpsig.views.grid import Grid
from gpsig.views.patterns import Bank
from gpsig.views.preparation import Preparation
from gpsig.views.rows import FittedView, Views

Stored: TypeAlias = dict[str, Any]

CUSTOM = "custom"  # in place of the description of a static kernel that is the user's own code


def store_options(options: dict[str, Any]) -> Stored:
    """The constructor's options, less the device, which `load` chooses, and any generator, which has been used."""
    stored = {name: value for name, value in options.items() if name != "device"}
    if options["static_kernel"] is not None:
        stored["static_kernel"] = describe(options["static_kernel"]) or CUSTOM
    if not isinstance(options["random_state"], Integral):
        stored["random_state"] = None
    if not isinstance(options["views"], list | tuple | None):
        stored["views"] = [str(name) for name in options["views"]]
    if not isinstance(options["static_channels"], list | tuple | None):
        stored["static_channels"] = list(options["static_channels"])
    if isinstance(options.get("class_weight"), Mapping):
        stored["class_weight"] = list(options["class_weight"].items())  # a label may not be fit to be a stored key
    return stored


def restore_options(stored: Stored, static_kernel: StaticKernel | None) -> dict[str, Any]:
    """Undo `store_options`. `static_kernel` is used only in place of one that could not be stored."""
    if isinstance(stored.get("class_weight"), list):
        stored = stored | {"class_weight": dict(stored["class_weight"])}
    description = stored["static_kernel"]
    if description is None:
        return stored
    if description != CUSTOM:
        return stored | {"static_kernel": rebuild(description)}
    if static_kernel is None:
        raise ValueError(
            "This estimator's static kernel is one of your own, which the file does not hold. Pass static_kernel=."
        )
    return stored | {"static_kernel": static_kernel}


def refitting_notice(file: FileName, content: Stored) -> str:
    """What a user must know about a file of another recipe."""
    count = len(content["data"]["lengths"])
    if content.get("only_inducing", False):
        held = f"the {count:,} inducing paths that it holds. It held no others, so fit it to all your paths if you can"
    else:
        held = f"its {count:,} training paths. Save it again to spare that work"
    return (
        f"{file} was written by a gpsig that computed other views, and will now predict somewhat differently. "
        f"It is being fitted again to {held}."
    )


def store_data(data: TrainingSet) -> Stored:
    return {
        "points": data.paths.points,
        "lengths": data.paths.lengths,
        "timed": data.timed,
        "targets": data.targets,
        "weights": data.weights,
        "covariates": data.covariates,
        "groups": data.groups,
    }


def restore_data(stored: Stored) -> TrainingSet:
    paths = RaggedPaths(stored["points"], stored["lengths"])
    return TrainingSet(
        paths, stored["timed"], stored["targets"], stored["weights"], stored["covariates"], stored["groups"]
    )


def store_predictor(predictor: Predictor[Any]) -> Stored:
    return {
        "preparation": _store_preparation(predictor.preparation),
        "gp": _store_fitted(predictor.fitted),
        "familiarity": predictor.familiarity._asdict(),
        "view_weights": predictor.view_weights,
        "longest": predictor.longest,
        "readout": predictor.readout.to_stored(),
    }


def restore_predictor(
    stored: Stored, data: TrainingSet, readout_type: type[AnyReadout], settings: Settings
) -> Predictor[AnyReadout]:
    preparation = _restore_preparation(stored["preparation"])
    return Predictor(
        preparation,
        _restore_fitted(stored["gp"], data, preparation, settings.static_kernel, settings.device),
        Familiarity(**stored["familiarity"]),
        readout_type.from_stored(stored["readout"]),
        stored["view_weights"],
        stored["longest"],
    )


def _store_preparation(preparation: Preparation) -> Stored:
    grid = None if preparation.grid is None else _by_field(preparation.grid)
    return {"moments": preparation.moments._asdict(), "grid": grid}


def _restore_preparation(stored: Stored) -> Preparation:
    return Preparation(Moments(**stored["moments"]), None if stored["grid"] is None else Grid(**stored["grid"]))


def _store_fitted(fitted: Fitted) -> Stored:
    """The rows, and an exact posterior, are far larger than the paths, and are left to be computed again."""
    prior = fitted.prior
    posterior = fitted.posterior
    factors = [{"outputs": each.outputs, "root": each.root, "white": each.white} for each in posterior.factors]
    is_exact = posterior.inducing_root is None
    return {
        "outputs": fitted.observations.values.clone(),  # a slice would bring the whole tensor along
        "typical_length": prior.views.typical_length,
        "banks": [_by_field(bank) for bank in prior.views.banks],
        "shape_banks": [_by_field(bank) for bank in prior.views.shape_banks],
        "views": {name: _by_field(view) for name, view in prior.views.by_name.items()},
        "view_kernels": {name: _store_view_kernel(part) for name, part in prior.kernel.by_name.items()},
        "log_channel_scales": prior.kernel.log_channels.detach(),
        "covariates": None if prior.covariates is None else prior.covariates._asdict(),
        "last_point": None if prior.last_point is None else prior.last_point._asdict(),
        "noises": prior.noises._asdict(),
        "posterior": None if is_exact else {"inducing_root": posterior.inducing_root, "factors": factors},
    }


def _restore_fitted(
    stored: Stored, data: TrainingSet, preparation: Preparation, static_kernel: Kernel, device: torch.device
) -> Fitted:
    basis = data[torch.arange(len(stored["outputs"]))]
    series = preparation.series(basis.paths)
    weights = data.relative_weights()[: len(basis)]
    observations = Observations(stored["outputs"], weights, basis.has_classes, basis.covariates, None).to(device)
    prior = _restore_prior(stored, series.channels, static_kernel, device)
    inputs = prior.inputs(series, prior.views.rows(series), basis.covariates)
    if stored["posterior"] is None:
        return Fitted.exact(prior, series, inputs, observations)
    factors = [
        Factor(each["outputs"], slice(None), each["root"].to(device), each["white"].to(device))
        for each in stored["posterior"]["factors"]
    ]
    posterior = Posterior(factors, stored["posterior"]["inducing_root"].to(device))
    return Fitted(prior, series, inputs, observations, posterior)


def _by_field(record: Grid | Bank | FittedView) -> Stored:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _on(device: torch.device, tensors: Stored) -> Stored:
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def _restore_prior(stored: Stored, channels: int, static_kernel: Kernel, device: torch.device) -> Prior:
    views = Views(
        by_name={name: FittedView(**view) for name, view in stored["views"].items()},
        banks=[Bank(**bank) for bank in stored["banks"]],
        shape_banks=[Bank(**bank) for bank in stored["shape_banks"]],
        typical_length=stored["typical_length"],
    )
    kernel = SumOfViews(views, channels, static_kernel)
    kernel.log_channels.data.copy_(stored["log_channel_scales"])
    for name, part in kernel.by_name.items():
        _restore_view_kernel(part, stored["view_kernels"][name])
    covariates = None if stored["covariates"] is None else CovariateKernel(**_on(device, stored["covariates"]))
    last_point = None if stored["last_point"] is None else LastPointTerm(**_on(device, stored["last_point"]))
    return Prior(views, kernel.to(device), covariates, last_point, Noises(**_on(device, stored["noises"])))


def _store_view_kernel(part: ViewKernel) -> Stored:
    return {
        "weight": part.weight.item(),
        "amplitude": part.lift.outputscale.detach(),
        "log_overall_scale": part.log_overall.detach(),
        "log_time_scale": part.log_time.detach(),
        "log_band_scales": part.log_bands.detach(),
        "static_kernel": parameter_values(part.lift.base_kernel),
    }


def _restore_view_kernel(part: ViewKernel, stored: Stored) -> None:
    part.weight.fill_(stored["weight"])
    part.lift.outputscale = stored["amplitude"]
    part.log_overall.data.copy_(stored["log_overall_scale"])
    part.log_time.data.copy_(stored["log_time_scale"])
    part.log_bands.data.copy_(stored["log_band_scales"])
    set_parameter_values(part.lift.base_kernel, stored["static_kernel"])
