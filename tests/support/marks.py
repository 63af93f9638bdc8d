import pytest


def quick_among(names, quick):
    """The names as a test's parameters, with those in `quick` marked so."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=[pytest.mark.quick] if name in quick else []) for name in names]
