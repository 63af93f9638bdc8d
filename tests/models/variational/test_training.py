"""Runs that are killed and resumed, or shared between processes."""

import signal

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpsig.storage import files
from tests.models.variational import worker
from tests.models.variational.worker import ROWS, SETTINGS, TARGETS, batches, classifier, interrupted_after, regressor
from tests.support.workers import exit_codes, start


@pytest.fixture(scope="module")
def uninterrupted():
    return classifier().fit(**SETTINGS).state_dict()


def test_a_killed_run_resumes_to_the_same_result(tmp_path, uninterrupted):
    assert exit_codes(start(worker.die_while_saving, tmp_path)) == [-signal.SIGKILL]
    assert files.load(tmp_path / "run.pt", kind="checkpoint")["progress"]["steps"] == 6
    for _ in ("resumed", "already finished"):
        assert_close(classifier().fit(checkpoint=tmp_path / "run.pt", **SETTINGS).state_dict(), uninterrupted)


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("stop", [5, 7, 12])
def test_a_shuffled_loader_resumes_exactly(tmp_path, own_generator, stop):
    def fit(stop=None, **options):
        served = []

        def collate(items):
            served.append(None)
            if len(served) == stop:
                raise KeyboardInterrupt
            return torch.utils.data.default_collate(items)

        generator = torch.Generator().manual_seed(1) if own_generator else None
        loader = DataLoader(TensorDataset(ROWS, TARGETS), 12, shuffle=True, collate_fn=collate, generator=generator)
        return regressor().fit(loader, **SETTINGS, **options).state_dict()

    with pytest.raises(KeyboardInterrupt):
        fit(stop, checkpoint=tmp_path / "run.pt")
    assert_close(fit(checkpoint=tmp_path / "run.pt"), fit(), rtol=0, atol=0)


def test_two_processes_give_the_parameters_of_one(tmp_path, uninterrupted):
    with pytest.raises(KeyboardInterrupt), interrupted_after(6):
        classifier().fit(checkpoint=tmp_path / "half.pt", **SETTINGS)
    assert exit_codes(*(start(worker.train_together, tmp_path, rank) for rank in range(2))) == [0, 0]
    expected = {
        "own paths": uninterrupted,
        "grouped by length": uninterrupted,
        "resumed": uninterrupted,
        "related": worker.regressor_of_groups().fit(**SETTINGS).state_dict(),
        "streamed": regressor().fit(batches((0, 20), (20, 30), (30, 41)), **SETTINGS).state_dict(),
        "streamed views": regressor(options=worker.FEW_VIEWS)
        .fit(batches((0, 20), (20, 30), (30, 41)), **SETTINGS)
        .state_dict(),
        "closed form": regressor().fit_posterior(verbose=False).state_dict(),
    }
    expected["on its own"] = expected["closed form"]
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
