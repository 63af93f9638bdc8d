"""Small training runs, and what the processes that take part in them do."""

import os
import signal
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from gpsig import pack
from gpsig.models import VariationalPathGP
from gpsig.models.variational.training import Trainer
from tests.support.path_data import LONE_SIGNATURE, walks

PATHS, TARGETS = walks(41)
ROWS, LABELS = pack(PATHS), TARGETS[:, 0].mul(2).round().clamp(-1, 1)
FEW_VIEWS = {"views": ["start", "ending"]}
SETTINGS = {"epochs": 3, "batch_size": 12, "lr": 0.04, "natural_lr": 0.1, "checkpoint_every": 2, "verbose": False}


def classifier():
    return VariationalPathGP(PATHS, LABELS, likelihood="multiclass", inducing=6)


def regressor(sample=slice(None), options=LONE_SIGNATURE):
    return VariationalPathGP(PATHS[sample], TARGETS[sample], inducing=6, **options)


def regressor_of_groups():
    groups = torch.arange(41) % 4
    return VariationalPathGP(PATHS, TARGETS + 3 * groups[:, None], groups=groups, inducing=6, **FEW_VIEWS)


def batches(*bounds):
    return [(ROWS[start:stop], TARGETS[start:stop]) for start, stop in bounds]


def interrupted_after(steps):
    """A context in which a fit meets Ctrl-C once its run has taken this many steps."""
    step = Trainer._step

    def step_or_stop(trainer, batch):
        if trainer.progress.steps == steps:
            raise KeyboardInterrupt
        return step(trainer, batch)

    return mock.patch.object(Trainer, "_step", step_or_stop)


def train_together(folder, rank):
    dist.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    # The shares differ in the size and the number of their batches, and each process starts from its own sample.
    share = batches((0, 9), (20, 25), (30, 41)) if rank == 0 else batches((9, 20), (25, 30))
    models = {
        "own paths": classifier().fit(checkpoint=folder / "run.pt", **SETTINGS),
        "resumed": classifier().fit(checkpoint=folder / "half.pt", **SETTINGS),
        "related": regressor_of_groups().fit(**SETTINGS),
        "streamed": regressor(slice(rank, None)).fit(share, **SETTINGS),
        "streamed views": regressor(slice(rank, None), FEW_VIEWS).fit(share, **SETTINGS),
        "closed form": regressor().fit_posterior(share, distributed=True, verbose=False),
        "on its own": regressor().fit_posterior(verbose=False)
        if rank == 0
        else regressor().fit_posterior(batch_size=7),
    }
    # The number of groups in a batch then differs between steps, and between the processes.
    with mock.patch.multiple("gpsig.data.paths", FREE_PADDING=0, MOST_PADDING=1.1):
        models["grouped by length"] = classifier().fit(**SETTINGS)
    torch.save({name: model.state_dict() for name, model in models.items()}, folder / f"{rank}.pt")
    dist.destroy_process_group()


def die_while_saving(folder):
    replace, saves = Path.replace, []

    def replace_or_die(draft, target):
        saves.append(target)
        if len(saves) == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(draft, target)

    Path.replace = replace_or_die
    classifier().fit(checkpoint=folder / "run.pt", **SETTINGS)
