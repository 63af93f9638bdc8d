"""The Triton kernels compiled for real cards, which needs none, by the calls that would launch them."""

import re

import pytest
import torch
from packaging.version import Version

from gpsig.solvers.tile import Profile

triton = pytest.importorskip("triton")
from tests.solvers.gpu.binaries import RBF, STREAM, build, sweeps, usage  # noqa: E402
from tests.solvers.gpu.cases import MAPPINGS  # noqa: E402

EVERY_PROFILE = tuple((profile, 1) for profile in Profile if profile != Profile.CUSTOM)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_the_default_order_spills_no_registers(mapping, dtype, capability):
    for binary in build(RBF._replace(mapping=mapping, dtype=dtype), capability):
        assert re.search(rf"\.target sm_{capability}", binary.asm["ptx"])
        assert usage(binary).spilled_bytes == 0
        assert bool(re.search(r"(add|mul|fma)[.a-z]*\.f64", binary.asm["ptx"])) == (dtype == torch.float64)
        assert "convert_layout" not in binary.asm["ttgir"]  # so each lane's numbers stay in one thread


OTHER_JOBS = {
    "16 channels to a thread": RBF._replace(leaves=((Profile.GAUSSIAN, 16),)),
    "every profile to a thread": RBF._replace(leaves=EVERY_PROFILE, terms=((0, 1), (2, 3, 4), (5, 6))),
    "order 8 to a thread": RBF._replace(order=8),
    "order 2": STREAM._replace(order=2),
    "order 8, with split steps": STREAM._replace(order=8, options="weights"),
    "8 channels in the largest team": STREAM._replace(points=(1024, 1024), leaves=((Profile.GAUSSIAN, 8),)),
    "6 channels": STREAM._replace(leaves=((Profile.GAUSSIAN, 6),)),
    "blocks of a wavefront": STREAM._replace(points=(384, 384), options="edges"),
    "every profile": STREAM._replace(leaves=EVERY_PROFILE, terms=((0, 1), (2, 3, 4), (5, 6))),
    "a rough lift on 1345 channels": STREAM._replace(leaves=((Profile.MATERN_12, 1345),)),
    "a given static kernel": STREAM._replace(options="given"),
    "levels": STREAM._replace(order=1, depth=4),
    "levels to a thread": RBF._replace(order=1, depth=4),
    "exact levels": STREAM._replace(depth=4),
    "every corner": STREAM._replace(options="gridded"),
}


@pytest.mark.parametrize("name", OTHER_JOBS)
def test_other_jobs_compile_in_full_precision_with_no_spill_in_a_step(name):
    for binary in build(OTHER_JOBS[name]):
        if binary.name in ("forward", "backward"):
            assert not re.search(r"f32\b", binary.asm["ttir"])
            assert OTHER_JOBS[name].order < 3 or re.search(r"0\.3333333333333333\d", binary.asm["ttir"])
        # Older assemblers spill a little in the longest lifts.
        if Version(triton.__version__) >= Version("3.9" if "every profile" in name else "3.7"):
            assert not any(sweep.spills for sweep in sweeps(binary))


@pytest.mark.parametrize(
    ("mapping", "longest", "more_options"), [("thread", 200, ("edges", "weights")), ("stream", 128, ())]
)
def test_no_length_count_or_option_compiles_again(mapping, longest, more_options):
    first = build(RBF._replace(mapping=mapping))
    for shape, points, options in [
        ((1, 16, 16), (17, 17), "upper same ragged"),
        ((3, 1, 1), (33, 33), "traced same low"),
        ((2, 3, 5), (longest, 16), ""),
        *(((1, 1, 1), (2, 2), option) for option in more_options),
    ]:
        again = build(RBF._replace(mapping=mapping, shape=shape, points=points, options=options))
        assert again[0] is first[0] and again[1] is first[1]
