import pytest
import torch
from torch.testing import assert_close

from tests.models import sharing_worker
from tests.models.sharing_worker import MODELS, STEPS, own_model
from tests.support.workers import exit_codes, start


def test_two_processes_share_the_pairs_and_find_what_one_does(tmp_path):
    assert exit_codes(*(start(sharing_worker.fit_together, tmp_path, rank) for rank in range(2))) == [0, 0]
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for name, make in MODELS.items():
        assert_close(results[0][name], make().fit(steps=STEPS, verbose=False).state_dict())
        assert_close(results[1][name], results[0][name], rtol=0, atol=0)
    for rank in range(2):
        assert_close(results[rank]["own"], own_model(rank).fit(steps=STEPS + rank, verbose=False).state_dict())
    first, second = (result["pairs"] for result in results)
    assert first + second == 41 * 40 / 2 and abs(first - second) < 41


def test_without_a_process_group_the_cure_is_named():
    with pytest.raises(ValueError, match="init_process_group"):
        own_model(0).fit(distributed=True)
