"""What each of two processes that fit exact GPs does."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from gpsig import NumericalError
from gpsig.models import ExactPathGP
from gpsig.solvers.cpu import backend
from tests.support.path_data import LONE_SIGNATURE, walks

PATHS, TARGETS = walks(41)
MODELS = {
    "one output": lambda: ExactPathGP(PATHS, TARGETS[:, 0], **LONE_SIGNATURE),
    "a sum of views": lambda: ExactPathGP(PATHS, TARGETS[:, 0]),
    "two outputs": lambda: ExactPathGP(PATHS, TARGETS, **LONE_SIGNATURE),
    "fewer paths than blocks": lambda: ExactPathGP(PATHS[:3], TARGETS[:3, 0], **LONE_SIGNATURE),
}
STEPS = 6


def own_model(rank):
    return ExactPathGP(PATHS[rank::2], TARGETS[rank::2, 0])


def fit_together(folder, rank):
    dist.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    results = {
        name: make().fit(steps=STEPS, distributed=True, verbose=False).state_dict() for name, make in MODELS.items()
    }
    results["own"] = own_model(rank).fit(steps=STEPS + rank, verbose=False).state_dict()
    with pytest.raises(ValueError, match="the same model of the same paths"):
        own_model(rank).fit(distributed=True, verbose=False)

    model, pairs, solve = MODELS["one output"](), [], backend.BACKEND.solve
    backend.BACKEND = backend.BACKEND._replace(
        solve=lambda tile: pairs.append(tile.pairs * (not tile.traced)) or solve(tile)
    )
    model.fit(steps=1, calibrate=False, distributed=True, verbose=False)  # to calibrate, each solves the whole Gram
    results["pairs"] = sum(pairs)

    def fail(tile):
        raise NumericalError("in one process alone")

    if rank == 1:
        backend.BACKEND = backend.BACKEND._replace(solve=fail)
    with pytest.raises(NumericalError, match="alone" if rank == 1 else "Another process"):
        model.fit(distributed=True, verbose=False)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
