"""A pretend `cuda:0` for a CPU build of Torch. `card.cpp` is the device, and `runtime` makes `torch.cuda` match it.

Its tensors are CUDA tensors in the host's memory. Mixing devices raises as on a card, the backward pass runs on
autograd's device thread, and `torch.cuda.set_sync_debug_mode` tells where the host would wait.
"""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.emulation.building import CannotEmulate, load_library


def install():
    """Give this process the card. Torch looks for devices as it is imported, so this must come first."""
    if "torch" in sys.modules:
        raise CannotEmulate("The pretend card must be loaded before Torch: python -m pytest -p tests.emulation.plugin")
    library = _load_device()
    from tests.emulation.card import runtime  # it imports Torch

    library.register_kernels()
    runtime.patch_torch(library)


def _load_device():
    torch_folder = Path(find_spec("torch").origin).parent
    build = runpy.run_path(str(torch_folder / "version.py"))
    if build["cuda"] or build["hip"]:
        release = build["__version__"].split("+")[0]
        raise CannotEmulate(
            f"The pretend card needs a CPU build of Torch, and {build['__version__']} is for GPUs. With a card, run "
            f"`make gpu`. Without one: pip install torch=={release}+cpu --index-url https://download.pytorch.org/whl/cpu"
        )
    source = Path(__file__).with_name("card.cpp").read_text()
    libraries = torch_folder / "lib"
    compiling = ["-std=c++20", "-O1", "-isystem", str(torch_folder / "include")]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-lc10"]
    return load_library("g++", source, compiling + linking, f"{build['__version__']} {build['git_version']}")
