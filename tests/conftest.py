import matplotlib.pyplot as plt
import pytest
import torch

from gpsig.gp.fit import Search
from gpsig.kernels import covariance
from gpsig.solvers import planning
from gpsig.solvers.cpu import backend as cpu


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def figures_off_screen():
    plt.switch_backend("Agg")
    yield
    plt.close("all")


@pytest.fixture
def is_emulated(pytestconfig):
    """Whether the card is that of `tests.emulation`."""
    return pytestconfig.pluginmanager.has_plugin("tests.emulation.plugin")


@pytest.fixture
def poisoned():
    """Torch fills every new buffer with NaN, so a read of one that was never written shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def short_start(monkeypatch):
    """A variational model takes two steps on the scales of a sum of views, for tests that need no accuracy."""
    monkeypatch.setattr("gpsig.models.exact.training.SCALE_STEPS", 2)


@pytest.fixture
def hasty(monkeypatch):
    """Each round of a full-batch fit takes two steps, for tests that compare two fits and need no accuracy."""
    run = Search.run
    monkeypatch.setattr(Search, "run", lambda search, steps, *others: run(search, min(steps, 2), *others))


@pytest.fixture
def plain_layout(monkeypatch):
    """Figures are drawn whole, but Matplotlib does not fit their panels together, which takes most of its time."""
    monkeypatch.setattr("matplotlib.layout_engine.ConstrainedLayoutEngine.execute", lambda engine, figure: None)


@pytest.fixture
def solved(monkeypatch):
    """The tiles that the CPU back end solves during a test. Those with `traced` are paths against themselves."""
    tiles, backend = [], cpu.BACKEND

    def solve(tile):
        tiles.append(tile)
        return backend.solve(tile)

    monkeypatch.setattr(cpu, "BACKEND", backend._replace(solve=solve))
    return tiles


@pytest.fixture
def mock_card(monkeypatch):
    """Sends the meta device to the Triton back end, as a card of an H100's size. Lists the launches, and runs none."""
    triton = pytest.importorskip("triton")
    from gpsig.solvers.gpu import backend, card

    launches = []
    choose_backend = covariance.choose_backend
    monkeypatch.setattr(
        covariance,
        "choose_backend",
        lambda name, device: backend.BACKEND if device.type == "meta" else choose_backend(name, device),
    )
    monkeypatch.setattr(card, "describe", lambda device: card.Card(multiprocessors=132, memory=80 * 2**30))
    monkeypatch.setattr(planning, "tile_budget", lambda device: 2**31)
    monkeypatch.setattr(triton.runtime.JITFunction, "run", lambda kernel, *_, **options: launches.append(kernel))
    return launches
