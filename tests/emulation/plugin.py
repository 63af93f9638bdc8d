"""Gives pytest the pretend card and the emulator: python -m pytest -p tests.emulation.plugin -m cuda

A test marked `ptx` runs the Triton kernels in the emulator. In any other, the CPU's solver stands in for them.
"""

from contextlib import nullcontext

import pytest

from tests.emulation import card
from tests.emulation.building import CannotEmulate


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    """This is the last moment before Torch is imported, so the hooks here import what they need themselves."""
    try:
        card.install()
        from tests.emulation import emulator

        emulator.install()
    except CannotEmulate as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    from tests.emulation import emulator, stand_in

    emulator.settings.reset()
    with nullcontext() if item.get_closest_marker("ptx") else stand_in.solving_on_the_host():
        return (yield)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("real_card"):
        pytest.skip(f"needs a real card: {marker.args[0]}")
