"""Whole models in files that run no code."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import fields
from typing import Any, ClassVar, Self

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import Mean
from torch import Tensor, nn

from gpsig.gp.constraints import parameter_values
from gpsig.kernels.lifts import StaticKernel
from gpsig.models.base.states import StatefulPathGP
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.options import ModelOptions
from gpsig.runtime.devices import default_card
from gpsig.storage import files
from gpsig.storage.printing import as_text
from gpsig.storage.recipes import NoRecipeError, follow_recipe, write_recipe

# The trial that a model passes before it is saved.
ROWS_TRIED = 3
TOLERANCE = 1e-5


class StorablePathGP(StatefulPathGP):
    """A model that is stored as its data, its options and its state, and is made again from those."""

    _STORED_KIND: ClassVar[str]

    def save(self, file: files.FileName) -> None:
        """Write the whole model: its training data, its options, its parameters and anything that it was told since.

        Args:
            file: Where to write. An earlier file stays as it was until the new one is complete.

        Raises:
            ValueError: If the model could not be made again from the file, as after a part of it has been replaced.
                Nothing is written then.
            TypeError: If a label or a category is an instance of your own class.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0]).fit(steps=5, verbose=False)
            >>> model.save("model.pt")
            >>> bool(ExactPathGP.load("model.pt").predict([[0, 1]])[0] == model.predict([[0, 1]])[0])
            True
        """
        if self.batch_shape:
            raise ValueError("This is a batch of fantasy models. Save the model that they were drawn from.")
        if hasattr(self, "input_transform") or hasattr(self, "outcome_transform"):
            raise ValueError(
                "A file cannot hold BoTorch's input_transform or outcome_transform. Store the state_dict, or make "
                "the model with transform= and standardize= in their place."
            )
        recipes = {}
        to_be_given = {}
        for option in fields(ModelOptions):
            part = getattr(self._options, option.name)
            try:
                recipes[option.name] = write_recipe(part)
            except NoRecipeError:
                to_be_given[option.name] = part
        # A change to these keys, or to those of `_stored_data`, needs a migration.
        content = {
            "format": self._format.to_stored(),
            "options": recipes,
            "to_be_given": {name: as_text(part) for name, part in to_be_given.items()},
            "data": _on_cpu(self._stored_data()),
            "state": _on_cpu(self.state_dict()),
            "frozen": [name for name, parameter in self.named_parameters() if not parameter.requires_grad],
            "training": self.training,
        }
        self._check_that_it_loads(content, to_be_given)
        files.save(file, content, kind=self._STORED_KIND)

    @classmethod
    def load(
        cls,
        file: files.FileName,
        *,
        static_kernel: StaticKernel | None = None,
        transform: nn.Module | None = None,
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        likelihood: Likelihood | None = None,
    ) -> Self:
        """Read what `save` wrote. No code in the file is run.

        A file holds gpsig's own parts and GPyTorch's usual ones. Where an option held any other, such as your own
        function or module, give that option again here, built as it was. It gets its learned values from the file.

        Args:
            file: What to read.
            static_kernel: As the model was made with it.
            transform: Likewise.
            covar_module: Likewise.
            mean_module: Likewise.
            likelihood: Likewise.

        Returns:
            The model, in the dtype that it had. It is on the CPU, or on a card that is Torch's default device.

        Raises:
            ValueError: If the file is damaged or of another kind, or an option has to be given. The message names it.

        Examples:
            >>> import torch
            >>> from gpsig.models import ExactPathGP
            >>> ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0], transform=torch.nn.Linear(1, 2)).save("model.pt")
            >>> ExactPathGP.load("model.pt", transform=torch.nn.Linear(1, 2)).train_targets.tolist()
            [10.0, 20.0]
        """
        content = files.load(file, kind=cls._STORED_KIND)
        offered = {
            "static_kernel": static_kernel,
            "transform": transform,
            "covar_module": covar_module,
            "mean_module": mean_module,
            "likelihood": likelihood,
        }
        given = {name: part for name, part in offered.items() if part is not None}
        _check_given_parts(content["to_be_given"], given, file)
        return cls._from_content(content, given).to(device=default_card())

    @classmethod
    def _from_content(cls, content: dict[str, Any], given: dict[str, Any]) -> Self:
        model = cls.__new__(cls)
        # Constructors may draw starting values, which must not disturb the user's random numbers.
        with torch.random.fork_rng(devices=[]):
            options = {name: follow_recipe(recipe) for name, recipe in content["options"].items()}
            model._restore(RowFormat.from_stored(content["format"]), ModelOptions(**options, **given), content["data"])
        model.load_state_dict(content["state"])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in content["frozen"])
        return model.train(content["training"])

    def _stored_data(self) -> dict[str, Any]:
        """All that the model has been given, apart from its options, as plain values and tensors."""
        raise NotImplementedError

    def _restore(self, row_format: RowFormat, options: ModelOptions, data: dict[str, Any]) -> None:
        """In place of the constructor, build the model from its `_stored_data`."""
        raise NotImplementedError

    def _a_few_rows(self) -> Tensor:
        """`(n, width)` rows to try the model on."""
        raise NotImplementedError

    def _check_that_it_loads(self, content: dict[str, Any], to_be_given: dict[str, Any]) -> None:
        complaint = (
            "This model has been changed since it was made, in a way that a file cannot hold. Build its covar_module, "
            "mean_module and likelihood first, and pass them to the constructor. Or store its state_dict."
        )
        try:
            twin = self._from_content(content, deepcopy(to_be_given))
        except RuntimeError as error:  # the state does not fit
            raise ValueError(complaint) from error
        own = self._copy().cpu()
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
def _behaviour(model: StorablePathGP) -> list[Tensor]:
    """What the model makes of its state: the constrained parameters, and the prior at a few rows."""
    prior = model.eval().forward(model._a_few_rows())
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
