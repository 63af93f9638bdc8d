"""Gaussian processes on paths: signature kernels for GPyTorch and BoTorch."""

from importlib import import_module
from typing import TYPE_CHECKING

from gpsig import transforms
from gpsig.data.packing import pack, unpack
from gpsig.errors import NumericalError
from gpsig.kernels import (
    FractionalBrownianKernel,
    FractionalNoiseKernel,
    MaternKernel,
    SignatureKernel,
    TruncatedSignatureKernel,
    signature_gram,
    signature_grid,
    signature_kernel,
    signature_levels,
    signature_mmd,
    signature_score,
)

if TYPE_CHECKING:
    from gpsig import bo, datasets, estimators, mmd, models, plots, processes
    from gpsig.estimators import SignatureFeatures, SignatureGPClassifier, SignatureGPRegressor
    from gpsig.mmd import mmd_test
    from gpsig.models.defaults import default_kernel

__all__ = [
    "FractionalBrownianKernel",
    "FractionalNoiseKernel",
    "MaternKernel",
    "NumericalError",
    "SignatureFeatures",
    "SignatureGPClassifier",
    "SignatureGPRegressor",
    "SignatureKernel",
    "TruncatedSignatureKernel",
    "bo",
    "datasets",
    "default_kernel",
    "estimators",
    "mmd",
    "mmd_test",
    "models",
    "pack",
    "plots",
    "processes",
    "signature_gram",
    "signature_grid",
    "signature_kernel",
    "signature_levels",
    "signature_mmd",
    "signature_score",
    "transforms",
    "unpack",
]

# The classes and functions that are loaded on first use, with their modules. The other late names are modules.
_MODULE_OF = {
    "SignatureFeatures": "estimators",
    "SignatureGPClassifier": "estimators",
    "SignatureGPRegressor": "estimators",
    "mmd_test": "mmd",
    "default_kernel": "models.defaults",
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        """Load the rest on first use, so that `import gpsig` brings in no BoTorch, scikit-learn or Matplotlib."""
        if name in _MODULE_OF:
            return getattr(import_module(f"gpsig.{_MODULE_OF[name]}"), name)
        if name in __all__:
            return import_module(f"gpsig.{name}")
        raise AttributeError(f"module 'gpsig' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
