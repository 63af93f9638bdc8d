"""The options that a model was made with, kept so that it can be saved, made again, or checked against a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import ConstantMean, Mean, ZeroMean
from torch import nn

from gpsig.kernels.lifts import StaticKernel
from gpsig.runtime.options import check_integer
from gpsig.views.table import MODEL_VIEWS, PATH, check_view_names

Length: TypeAlias = int | Literal["auto"] | None

SIGNATURE_LENGTH = 24  # points, to which the signature kernel's paths are averaged down beside other views


@dataclass(frozen=True)
class ModelOptions:
    """The options that the models have. Their names are part of the stored format."""

    static_kernel: StaticKernel | None = None
    transform: nn.Module | None = None
    add_time: bool | None = None
    order: int = 2
    covar_module: Kernel | None = None
    mean_module: Mean | None = None
    likelihood: Likelihood | str | None = None
    standardize: bool = True
    depth: int | None = None
    views: Sequence[str] = (PATH,)
    length: int | None = None

    @property
    def sums_views(self) -> bool:
        """Whether the default kernel is more than one signature kernel."""
        return list(self.views) != [PATH]

    @property
    def keeps_gaps(self) -> bool:
        """Whether only the sum of views reads the rows, which knows what to make of values that were not measured."""
        return self.sums_views and self.transform is None and is_plain_mean(self.mean_module)

    def with_views(self, views: Iterable[str] | None, length: Length) -> ModelOptions:
        """The options with these two as the user gave them, checked, and with their defaults filled in."""
        if self.covar_module is not None:
            if views is not None or length != "auto":
                raise ValueError(
                    "covar_module is the whole kernel, so views and length would be ignored. Pass only one."
                )
            return self
        shapes_signature = self.static_kernel is not None or self.depth is not None
        is_designed = shapes_signature or self.transform is not None or self.add_time is False
        is_lone_signature = is_designed and views is None
        if views is None:
            views = [PATH] if is_lone_signature else MODEL_VIEWS
        names = check_view_names(views)
        if PATH not in names and (shapes_signature or length != "auto"):
            raise ValueError(
                f"static_kernel, depth and length are for the view {PATH!r}. Add it to views, or omit them."
            )
        if length == "auto":
            length = None if is_lone_signature else SIGNATURE_LENGTH
        return replace(self, views=names, length=None if length is None else check_integer("length", length, least=2))


def is_plain_mean(mean: Mean | None) -> bool:
    """Whether it reads nothing of a row. None stands for the default, which is constant."""
    return mean is None or type(mean) in (ConstantMean, ZeroMean)
