"""Whole models in files that run no code, and a model's `state_dict`.

A state records what it was made for, so as not to be loaded over other columns or data. Hooks write and check that,
since a host may load a model inside another.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import pandas as pd
import torch
from torch import Tensor, nn

from gpsig.data.schema import TIME_FORMS
from gpsig.data.tables import are_text
from gpsig.gp.constraints import parameter_values
from gpsig.gp.likelihoods.noise import CorrelatedGaussianLikelihood, log_scale_floors
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.options import ModelOptions
from gpsig.runtime.devices import default_card
from gpsig.storage import files
from gpsig.storage.fingerprints import Observed, as_text
from gpsig.storage.migrations.state import (
    CLOCK_STOPS_EARLY,
    DATA,
    LAYOUT,
    LENGTH,
    RECORD,
    kernel_form,
    layout_entry,
    noises_on_log_scale,
    read_layout,
    separated_outputs,
    under,
)
from gpsig.storage.recipes import NoRecipeError, follow_recipe, write_recipe
from gpsig.views.table import PATH

if TYPE_CHECKING:
    from gpsig.models.base import PathGP


Model = TypeVar("Model", bound="PathGP")

# The trial that a model passes before it is saved.
ROWS_TRIED = 3
TOLERANCE = 1e-5

UNCHECKED = "made_for.any_model"  # marks a state that is loaded with `strict=False`, which Torch does not tell a hook
TIMES = "the times"
TAKE_ANYWAY = "To take its values all the same, call load_state_dict(state, strict=False)."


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


def add_record(model: PathGP, state: dict[str, Tensor], prefix: str, *others: object) -> None:
    """The hook after `state_dict`."""
    parts = model._default_parts
    stops_early = parts is not None and parts.features.clock_stops_early
    state[prefix + LAYOUT] = layout_entry(layout_of(model))
    state[prefix + DATA] = _observed(model).entry()
    state[prefix + CLOCK_STOPS_EARLY] = torch.tensor(float(stops_early), device="cpu")


def prepare_for_state(model: PathGP, state: dict[str, Tensor], prefix: str, *others: object) -> None:
    """The hook before `load_state_dict`. It gets a copy of the state, and refuses before anything has changed."""
    stored = under(prefix, state)
    if UNCHECKED not in stored:
        if LAYOUT in stored:
            _check_layout(model, read_layout(stored[LAYOUT]))
        if DATA in stored:
            _check_data(model, stored[DATA])
    match_kernel(model, stored)
    upgraded = noises_on_log_scale(stored, log_scale_floors(model.likelihood))
    if isinstance(model.likelihood, CorrelatedGaussianLikelihood):
        upgraded |= separated_outputs(stored | upgraded)
    state.update({prefix + name: value for name, value in upgraded.items()})
    for name in (*RECORD, UNCHECKED):
        state.pop(prefix + name, None)


def match_kernel(model: PathGP, state: Mapping[str, Tensor]) -> None:
    """Build a default kernel again, if the one in a state that is about to fill it was built otherwise."""
    parts = model._default_parts
    place = next((name for name, part in model.named_modules() if parts is not None and part is parts.whole), None)
    if parts is None or place is None:
        return
    options = model._options
    form_in = partial(kernel_form, kernel=f"{place}.", has_transform=options.transform is not None)
    stored = form_in(state)
    own = form_in(model.state_dict())
    if stored is None or own is None:
        return
    wanted = replace(options, **stored.options) if PATH in options.views and not own.options else options
    step_clock = stored.step_clock if options.add_time is None else own.step_clock
    if (wanted, step_clock, stored.windows_term) != (options, own.step_clock, own.windows_term):
        row_format = replace(model._format, has_step_clock=step_clock)
        with torch.random.fork_rng(devices=[]):  # the user's transform may draw random numbers
            parts = model._rebuild_kernel(row_format, wanted, stored.windows_term)
        kernel = cast(nn.Module, parts.whole)
        # The rows keep their marks, which are for a clock alone to see.
        parts.features.removes_marks |= model._format.has_step_clock and not step_clock
        _freeze_like(kernel, model.get_submodule(place))
        for part in (kernel, parts.features):
            part.to(model.target_scale).train(model.training)
        model.set_submodule(place, kernel)
        model._options = wanted
        model._default_parts = parts
    parts.features.clock_stops_early = stored.clock_stops_early


def _freeze_like(kernel: nn.Module, earlier: nn.Module) -> None:
    """A parameter that the earlier kernel lacked is frozen only if all of that was."""
    learned = {name: parameter.requires_grad for name, parameter in earlier.named_parameters()}
    for name, parameter in kernel.named_parameters():
        if not learned.get(name, any(learned.values())):
            parameter.requires_grad_(False)


def layout_of(model: PathGP) -> dict[str, object]:
    """What gives each of a model's parameters its meaning, by the name that a message gives it. None is unknown."""
    schema = model.schema
    covariates = model._format.covariates
    options = model._options
    return {
        "the paths' columns": schema.column_names if are_text(schema.column_names) else None,
        "the paths' steps": schema.step_names if are_text(schema.step_names) else None,
        TIMES: "absent" if schema.dated is None else TIME_FORMS[schema.dated],
        "the covariates": None if covariates is None else covariates.names,
        "the categories": None if covariates is None else [_spelled(labels) for labels in covariates.categories],
        "the targets' columns": model.target_names,
        "the classes": _spelled(getattr(model, "classes", None)),
        "the order and the depth": f"{options.order} and {options.depth}" if options.covar_module is None else None,
    } | ({} if options.length is None else {LENGTH: options.length})


def _check_layout(model: PathGP, stored: dict[str, object]) -> None:
    """Refuse a state whose parameters would be put to other columns, categories or classes."""
    if model.schema.packed:  # such rows do not say whether their first channel is a time
        del stored[TIMES]
    for name, here in layout_of(model).items():
        there = stored.get(name)
        if there is not None and here is not None and there != here:
            raise ValueError(
                f"This state is from a model in which {name} were {there}, and here they are {here}. Give them as "
                f"they were then, or keep whole models with save and load. {TAKE_ANYWAY}"
            )


def _check_data(model: PathGP, entry: Tensor) -> None:
    observed = _observed(model)
    if not observed.begins_with(entry):
        raise ValueError(
            f"This state is from a model that had observed {int(entry[0]):,} paths, and this model's "
            f"{observed.count:,} do not begin with the same paths and targets. A state holds no data, so this model "
            f"would predict otherwise. To keep a model whole, use save and load. {TAKE_ANYWAY}"
        )


def _observed(model: PathGP) -> Observed:
    row_format = model._format
    pairs = model._observed_pairs()
    return Observed((*row_format.split(row_format.filled_rows(rows)), targets) for rows, targets in pairs)


def _spelled(labels: Sequence[Hashable] | None) -> list[str] | None:
    # Through pandas, dates and durations print alike whatever container they came in.
    return None if labels is None else [str(label) for label in pd.Series(labels).tolist()]
