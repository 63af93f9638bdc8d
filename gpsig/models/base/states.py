"""A model's `state_dict`: what it records beyond the parameters, and how one from an earlier release is taken."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from gpsig.gp.likelihoods.noise import CorrelatedGaussianLikelihood
from gpsig.kernels.views import PATH, SumOfViews
from gpsig.models import records
from gpsig.models.base.posterior import PathGP
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.options import ModelOptions
from gpsig.models.outputs import Units
from gpsig.storage.lone_signature import follow_stored_views
from gpsig.storage.migrations.state import separated_outputs


class StatefulPathGP(PathGP):
    """A model that checks each state that it is given. Hooks do that, since a host may load it inside another."""

    def _set_up(self, row_format: RowFormat, options: ModelOptions, covar_module: Kernel, units: Units) -> None:
        super()._set_up(row_format, options, covar_module, units)
        self.register_state_dict_post_hook(_add_record)
        self.register_load_state_dict_pre_hook(_prepare_for_state)

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Mapping[str, Tensor], strict: bool = True, keep_transforms: bool = True, assign: bool = False
    ) -> tuple[list[str], list[str]]:
        """Take the parameters and the scales of a model that was made with the same options.

        Args:
            state_dict: What that model's `state_dict()` returned.
            strict: Whether it must have this model's keys, and come from a model of the same columns and classes. An
                exact model's training data must also begin with that model's.
            keep_transforms: BoTorch's option, which has no effect here.
            assign: Whether to take its tensors themselves, and not copies.

        Returns:
            The missing keys and the unexpected ones, as from any Torch module.

        Raises:
            ValueError: If the columns, the classes or the data differ. The model is then as it was.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> first, second = (ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0]) for _ in range(2))
            >>> first.likelihood.noise = 0.25
            >>> second.load_state_dict(first.state_dict())
            <All keys matched successfully>
            >>> round(second.likelihood.noise.item(), 2)
            0.25
        """
        if not strict:
            state_dict = {name: value for name, value in state_dict.items() if name not in records.CHECKED}
        # BoTorch's version restandardises the training targets, which are kept here in their own units.
        return nn.Module.load_state_dict(self, state_dict, strict, assign)

    def _layout(self) -> records.Layout:
        return records.layout_of(self._format, self._options, self.target_names, classes=None)

    def _follow_stored_kernel(self, stored_names: Collection[str]) -> None:
        """Give a default kernel the parts of the one in a state that is about to be loaded, and will fill them."""
        if self._default_parts is not None:
            self._default_parts.follow_stored_clock(self, stored_names)

    def _follow_stored_views(self, stored_names: Collection[str]) -> None:
        parts = self._default_parts
        if parts is None or not isinstance(parts.kernel, SumOfViews):
            return
        follow_stored_views(self.covar_module, stored_names, "covar_module.")
        if parts.kernel.signature is not None and parts.kernel not in self.covar_module.modules():
            parts.kernel = parts.kernel.signature
            self._options = replace(self._options, views=[PATH], length=None)


def _add_record(model: StatefulPathGP, state: dict[str, Tensor], prefix: str, *others: object) -> None:
    parts = model._default_parts
    stops_early = parts is not None and parts.features.clock_stops_early
    state[prefix + records.LAYOUT] = records.layout_entry(model._layout())
    state[prefix + records.DATA] = records.Observed(model._format, model._observed_pairs()).entry()
    state[prefix + records.CLOCK_STOPS_EARLY] = torch.tensor(float(stops_early), device="cpu")


def _prepare_for_state(model: StatefulPathGP, state: dict[str, Tensor], prefix: str, *others: object) -> None:
    """Called with a copy of any state that the model is about to load, before anything has changed."""
    layout, data, stops_early = (state.pop(prefix + name, None) for name in records.ALL_ENTRIES)
    if layout is not None:
        records.check_layout(layout, model._layout(), packed=model.schema.packed)
    if data is not None:
        records.Observed(model._format, model._observed_pairs()).check(data)

    names = {name.removeprefix(prefix) for name in state}
    if layout is None or records.LENGTH not in records.read_layout(layout):
        model._follow_stored_views(names)
    model._follow_stored_kernel(names)
    parts = model._default_parts
    if parts is not None and parts.name_of_centre(model) in names:
        parts.features.clock_stops_early = stops_early is None or bool(stops_early)
    if isinstance(model.likelihood, CorrelatedGaussianLikelihood):
        state.update(separated_outputs(state, prefix))
