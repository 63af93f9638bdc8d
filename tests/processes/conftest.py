from functools import lru_cache

import pytest

from gpsig.processes import hurst

remembered = lru_cache(maxsize=256)(hurst._autocovariance)


@pytest.fixture(autouse=True)
def autocovariances_are_remembered(monkeypatch):
    """Every search for H starts with the same guesses, and many tests repeat a search."""
    monkeypatch.setattr(hurst, "_autocovariance", remembered)
