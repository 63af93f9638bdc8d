"""A state of one signature kernel, which was the default up to 0.2.0, given to a default kernel that sums views."""

from collections.abc import Collection

from gpytorch.kernels import Kernel

from gpsig.kernels.covariates import PathAndCovariateKernel
from gpsig.kernels.views import SumOfViews


def follow_stored_views(kernel: Kernel, names: Collection[str], prefix: str, *others: object) -> None:
    """Leave a default kernel only its signature part, if that is all that a state has. It is a hook before loading."""
    stored = [name for name in names if name.startswith(prefix)]
    has_signature = any(".static_kernel." in name for name in stored)
    if not has_signature or any(name.endswith(".raw_effects") for name in stored):
        return
    for owner in list(kernel.modules()):
        for name, child in list(owner.named_children()):
            if isinstance(child, SumOfViews) and child.signature is not None:
                child.signature.transform = child.transform
                child.signature.channels = child.channels
                setattr(owner, name, child.signature)
                if isinstance(owner, PathAndCovariateKernel) and owner.on_totals is not None:
                    owner.on_totals.transform = None
