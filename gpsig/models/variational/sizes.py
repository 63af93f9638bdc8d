"""The size of a variational fit's batches and the length of its run, and their defaults."""

import math

import torch

from gpsig.models.variational.batches import Batches
from gpsig.models.variational.checkpoints import Checkpoint
from gpsig.runtime.options import check_integer

USUAL_BATCH = 256
# A card takes little longer over a larger batch. It gets one as far as that leaves an epoch enough steps.
LARGEST_CARD_BATCH = 4096
LEAST_STEPS_IN_EPOCH = 32

# By default, a fit sees this many paths, in at most this many epochs.
DEFAULT_PATHS = 100_000
MOST_DEFAULT_EPOCHS = 300


def default_batch_size(count: int, device: torch.device, checkpoint: Checkpoint | None) -> int:
    """For `count` training paths. A run that began with the usual size, on any device, goes on with it."""
    size = min(LARGEST_CARD_BATCH, count // LEAST_STEPS_IN_EPOCH)
    if device.type != "cuda" or size <= USUAL_BATCH:
        return USUAL_BATCH
    began_with_usual = checkpoint is not None and checkpoint.stored_batch_size == USUAL_BATCH
    return USUAL_BATCH if began_with_usual else size


def paths_in_epoch(batches: Batches, num_paths: int | None) -> int:
    """The option `num_paths`, checked, or its default."""
    if num_paths is not None:
        return check_integer("num_paths", num_paths, least=1)
    counted = batches.count()
    if counted is None:
        raise ValueError("These batches cannot be counted unread. Pass num_paths=, the paths in one pass.")
    if counted == 0:
        raise ValueError("The batches hold no path. Pass at least one.")
    return counted


def epochs_to_run(batches: Batches, epochs: int | None, num_paths: int, enlargement: float) -> int:
    """The option `epochs`, checked, or its default. An `enlargement` of the default batch costs that no steps."""
    if epochs is None:
        wanted = math.ceil(enlargement * DEFAULT_PATHS / num_paths)
        return 1 if batches.is_single_use else min(MOST_DEFAULT_EPOCHS, wanted)
    epochs = check_integer("epochs", epochs, least=1)
    if batches.is_single_use and epochs > 1:
        raise ValueError("An iterator can be read only once. For more epochs, pass a DataLoader or a list.")
    return epochs
