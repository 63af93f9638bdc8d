"""The rules that the pretend card restates. On a real card, the same tests show that they are CUDA's."""

import threading

import pytest
import torch

from tests.support.waits import waits_of

pytestmark = [pytest.mark.cuda, pytest.mark.quick]

MIXES = {
    "a sum": lambda card, host: card + host,
    "a product": lambda card, host: card @ host,
    "a join": lambda card, host: torch.cat([card, host]),
    "a mask": lambda card, host: card.where(host > 0, 0),
    "an index on the card": lambda card, host: host[card.long()],
}
WAITS = {
    "arithmetic": (lambda card: (card * torch.tensor(2.0)).sum(), 0),
    "a slice": (lambda card: card[1:], 0),
    "an upload that does not block": (lambda card: torch.ones(3).to(card.device, non_blocking=True), 0),
    "an upload": (lambda card: torch.ones(3).to(card.device), 1),
    "a download": (lambda card: card.tolist(), 1),
    "a number": (lambda card: card[0].item(), 1),
    "a mask as index": (lambda card: card[card > 0], 1),
}


@pytest.mark.parametrize("name", MIXES)
def test_mixing_devices_raises(name):
    with pytest.raises(RuntimeError, match="device"):
        MIXES[name](torch.ones(3, device="cuda"), torch.ones(3))


def test_numpy_cannot_read_the_card():
    with pytest.raises(TypeError, match="cuda:0"):
        torch.ones(3, device="cuda").numpy()


@pytest.mark.parametrize("name", WAITS)
def test_what_makes_the_host_wait(name):
    operation, count = WAITS[name]
    card = torch.ones(3, device="cuda")
    assert len(waits_of(lambda: operation(card))) == count


def test_the_backward_pass_has_a_thread_of_its_own_and_its_waits_count():
    threads = []
    leaf = torch.ones((), device="cuda", requires_grad=True)
    leaf.register_hook(lambda gradient: threads.append((threading.get_ident(), gradient.item())))
    assert len(waits_of((2 * leaf).backward)) == 1
    assert threads[0][0] != threading.get_ident()


def test_a_seed_repeats_the_cards_draws_which_are_not_the_cpus():
    draws = []
    for device in ("cuda", "cuda", "cpu"):
        torch.manual_seed(1)
        draws.append(torch.rand(3, device=device).tolist())
    assert draws[0] == draws[1] != draws[2]
