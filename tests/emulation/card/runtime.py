"""The parts of `torch.cuda` that a CPU build lacks, for a card of an H100's size."""

from types import SimpleNamespace

import torch

_MEMORY = 80 * 2**30
_PROPERTIES = SimpleNamespace(name="pretend", multi_processor_count=132, total_memory=_MEMORY, major=9, minor=0)
_ANSWERS = {  # of functions in `torch.cuda`, whatever their arguments
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "_exchange_device": 0,
    "_maybe_exchange_device": 0,
    "get_device_properties": _PROPERTIES,
    "get_device_name": _PROPERTIES.name,
    "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "mem_get_info": (_MEMORY, _MEMORY),
    "memory_reserved": 0,
    "memory_allocated": 0,
    "max_memory_allocated": 0,
    "reset_peak_memory_stats": None,
    "empty_cache": None,
    "synchronize": None,
    "set_device": None,
    "_lazy_init": None,
}
_SYNC_DEBUG_MODES = ("default", "warn", "error")  # as `SyncDebugMode` in card.cpp


def patch_torch(library):
    for name, answer in _ANSWERS.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.set_sync_debug_mode = lambda mode: library.set_sync_debug_mode(_SYNC_DEBUG_MODES.index(mode))
    _patch_generator()
    _patch_storages()


def _patch_generator():
    """The card has a generator of its own. As on a real one, a seed gives other numbers there than on the CPU."""
    generator = torch.Generator()
    torch.ops.pretend_card.use_generator(generator)

    def manual_seed(seed):
        generator.manual_seed(seed ^ 0xCA2D)

    torch.cuda.default_generators = (SimpleNamespace(manual_seed=manual_seed),)
    torch.cuda.manual_seed = manual_seed
    torch.cuda.manual_seed_all = manual_seed
    torch.cuda.get_rng_state = lambda device=None: generator.get_state()
    torch.cuda.set_rng_state = lambda state, device=None: generator.set_state(state)


def _patch_storages():
    """A CPU build's Python cannot make a storage on a card, except as a tensor's. Copying and unpickling need to."""

    def as_bytes(storage):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    torch.storage._to = lambda storage, device, non_blocking: as_bytes(storage).to(device).untyped_storage()
    torch.UntypedStorage.clone = lambda storage: as_bytes(storage).clone().untyped_storage()
