"""The choice between the two mappings of pairs to threads. It is made for a whole job, before that is tiled."""

from gpsig.solvers.gpu import card
from gpsig.solvers.gpu.stream import backend as stream
from gpsig.solvers.gpu.strips import backend as strips
from gpsig.solvers.tile import Backend, Tile

_MANY_PAIRS = 128  # to a multiprocessor: from here, a pair to a thread fills the card
_NARROW = 16  # features; more are worth a matrix product


def _choose_mapping(job: Tile) -> Backend:
    """A pair to a thread has been timed, and is fast, on many pairs of narrow paths. The stream takes the rest."""
    is_large = job.pairs >= _MANY_PAIRS * card.describe(job.x.points.device).multiprocessors
    is_narrow = job.lift.fusable and job.x.points.shape[-1] <= _NARROW
    return strips.BACKEND if is_large and is_narrow and not job.gridded else stream.BACKEND


BACKEND = stream.BACKEND._replace(delegate=_choose_mapping)
