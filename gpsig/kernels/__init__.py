"""GPyTorch kernels on paths and on points, and the signature kernel as functions."""

from gpsig.kernels.fractional import FractionalBrownianKernel, FractionalNoiseKernel
from gpsig.kernels.functions import signature_gram, signature_grid, signature_kernel, signature_levels
from gpsig.kernels.losses import signature_mmd, signature_score
from gpsig.kernels.matern import MaternKernel
from gpsig.kernels.signature import SignatureKernel, TruncatedSignatureKernel

__all__ = [
    "FractionalBrownianKernel",
    "FractionalNoiseKernel",
    "MaternKernel",
    "SignatureKernel",
    "TruncatedSignatureKernel",
    "signature_gram",
    "signature_grid",
    "signature_kernel",
    "signature_levels",
    "signature_mmd",
    "signature_score",
]
