from types import SimpleNamespace

import pytest
import torch

from gpsig.models import VariationalPathGP
from gpsig.models.variational.checkpoints import Checkpoint
from gpsig.models.variational.training import default_batch_size, epochs_to_run

CPU, CARD = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize(("count", "on_card"), [(100, 256), (8000, 256), (32_000, 1000), (10**6, 4096)])
def test_a_card_gets_larger_batches_and_no_fewer_steps(count, on_card):
    sizes = [default_batch_size(count, device, None) for device in (CPU, CARD)]
    assert sizes == [256, on_card]
    epochs = epochs_to_run(SimpleNamespace(is_single_use=False), None, count, on_card / 256, from_sample=False)
    assert epochs == 300 or epochs * count / on_card >= 100_000 / 256


def test_a_run_that_began_with_the_usual_batch_keeps_it_on_a_card(tmp_path):
    file = tmp_path / "run.pt"
    assert default_batch_size(10**6, CARD, Checkpoint(file, 1)) == 4096
    VariationalPathGP([[0, 1], [0, 2]], [1.0, 2.0], views=["path"]).fit(epochs=1, checkpoint=file, verbose=False)
    assert default_batch_size(10**6, CARD, Checkpoint(file, 1)) == 256
