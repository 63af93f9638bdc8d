"""Maps from `(..., length, channels)` paths to paths. Chain them with `torch.nn.Sequential`.

None of them lets padding change a signature: a repeated last point stays a repeated last point, or the transform
takes one fixed length and refuses any other. Each takes a tensor, an array or a list, and returns a tensor.
"""

from gpsig.transforms.extending import Basepoint, Cumulative, Lags, LeadLag, TimeGrid
from gpsig.transforms.fading import Fade
from gpsig.transforms.standardizing import Standardize

__all__ = ["Basepoint", "Cumulative", "Fade", "Lags", "LeadLag", "Standardize", "TimeGrid"]
