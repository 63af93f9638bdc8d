"""Whole models in files that run no code: their data, their options and their state."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from gpsig.gp.constraints import parameter_values
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.options import ModelOptions
from gpsig.runtime.devices import default_card
from gpsig.storage import files
from gpsig.storage.fingerprints import as_text
from gpsig.storage.recipes import NoRecipeError, follow_recipe, write_recipe

if TYPE_CHECKING:
    from gpsig.models.base import PathGP

Model = TypeVar("Model", bound="PathGP")

# The trial that a model passes before it is saved.
ROWS_TRIED = 3
TOLERANCE = 1e-5


def write_model(model: PathGP, file: files.FileName) -> None:
    """As `PathGP.save`."""
    if model.batch_shape:
        raise ValueError("This is a batch of fantasy models. Save the model that they were drawn from.")
    if hasattr(model, "input_transform") or hasattr(model, "outcome_transform"):
        raise ValueError(
            "A file cannot hold BoTorch's input_transform or outcome_transform. Store the state_dict, or make "
            "the model with transform= and standardize= in their place."
        )
    recipes = {}
    to_be_given = {}
    for option in fields(ModelOptions):
        part = getattr(model._options, option.name)
        try:
            recipes[option.name] = write_recipe(part)
        except NoRecipeError:
            to_be_given[option.name] = part
    # A change to these keys, or to those of `_stored_data`, needs a migration.
    content = {
        "format": model._format.to_stored(),
        "options": recipes,
        "to_be_given": {name: as_text(part) for name, part in to_be_given.items()},
        "data": _on_cpu(model._stored_data()),
        "state": _on_cpu(model.state_dict()),
        "frozen": [name for name, parameter in model.named_parameters() if not parameter.requires_grad],
        "training": model.training,
    }
    _check_that_it_loads(model, content, to_be_given)
    files.save(file, content, kind=model._STORED_KIND)


def read_model(cls: type[Model], file: files.FileName, **offered: object) -> Model:
    """As `PathGP.load`. The parts that the user has not `offered` are None."""
    content = files.load(file, kind=cls._STORED_KIND)
    given = {name: part for name, part in offered.items() if part is not None}
    _check_given_parts(content["to_be_given"], given, file)
    return _from_content(cls, content, given).to(device=default_card())


def _from_content(cls: type[Model], content: dict[str, Any], given: dict[str, Any]) -> Model:
    model = cls.__new__(cls)
    # Constructors may draw starting values, which must not disturb the user's random numbers.
    with torch.random.fork_rng(devices=[]):
        options = {name: follow_recipe(recipe) for name, recipe in content["options"].items()}
        model._restore(RowFormat.from_stored(content["format"]), ModelOptions(**options, **given), content["data"])
    model.load_state_dict(content["state"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in content["frozen"])
    return model.train(content["training"])


def _check_that_it_loads(model: PathGP, content: dict[str, Any], to_be_given: dict[str, Any]) -> None:
    complaint = (
        "This model has been changed since it was made, in a way that a file cannot hold. Build its covar_module, "
        "mean_module and likelihood first, and pass them to the constructor. Or store its state_dict."
    )
    try:
        twin = _from_content(type(model), content, deepcopy(to_be_given))
    except RuntimeError as error:  # the state does not fit
        raise ValueError(complaint) from error
    own = model._copy().cpu()
    pairs = zip(_behaviour(own), _behaviour(twin), strict=False)
    has_same_parts = [*map(as_text, own.children())] == [*map(as_text, twin.children())]
    if not has_same_parts or not all(torch.allclose(*pair, rtol=TOLERANCE) for pair in pairs):
        raise ValueError(complaint)


def _on_cpu(values: dict[str, Any]) -> dict[str, Any]:
    """Tensors are copied, since the file would hold all of the data that one is a view of."""
    return {
        name: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
        for name, value in values.items()
    }


@torch.no_grad()
def _behaviour(model: PathGP) -> list[Tensor]:
    """What the model makes of its state: the constrained parameters, and the prior at a few rows."""
    training = model._training_inputs()
    shortest = training[training.paths.lengths.argsort(stable=True)[:ROWS_TRIED]]
    prior = model.eval().forward(shortest.rows(training.paths.longest if model._reads_fixed_columns() else None))
    return [*parameter_values(model).values(), prior.mean, prior.covariance_matrix]


def _check_given_parts(wanted: dict[str, str], given: dict[str, Any], file: files.FileName) -> None:
    for name in given.keys() - wanted.keys():
        raise ValueError(f"{file} holds all that its model had as {name}. Leave out {name}=.")
    for name, description in wanted.items():
        if name not in given:
            raise ValueError(
                f"The model in {file} was made with {name}={description}, whose code a file cannot hold. Give it "
                f"again, as load(file, {name}=...). Its learned values come from the file."
            )
        if as_text(given[name]) != description:
            raise ValueError(
                f"The model in {file} was made with {name}={description}, not {as_text(given[name])}. Give the same."
            )
