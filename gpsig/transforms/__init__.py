"""Maps from `(..., length, channels)` paths to paths. Chain them with `torch.nn.Sequential`.

None of them lets padding change a signature: a repeated last point stays a repeated last point, or the transform
takes one fixed length and refuses any other. Each takes a tensor, an array or a list, and returns a tensor.
"""

from gpsig.transforms.maps import Basepoint, Cumulative, Fade, Lags, LeadLag, Standardize, TimeGrid

__all__ = ["Basepoint", "Cumulative", "Fade", "Lags", "LeadLag", "Standardize", "TimeGrid"]
