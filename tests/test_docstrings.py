"""Every public name is documented, typed, and has an example that runs."""

import doctest
import inspect
import re
from types import ModuleType

import pytest

import gpsig


def public_objects(module):
    for name in module.__all__:
        member = getattr(module, name)
        yield from public_objects(member) if isinstance(member, ModuleType) else [member]


def own_methods(kind):
    """Public methods that gpsig brings in. Those that GPyTorch, BoTorch or scikit-learn define are documented there."""
    hosts = [base for base in kind.__mro__ if not base.__module__.startswith("gpsig")]
    for name, member in inspect.getmembers(kind, lambda member: inspect.isroutine(member) or type(member) is property):
        function = getattr(member, "fget", member)
        is_inherited = any(hasattr(host, name) for host in hosts)
        if not (name.startswith("_") or is_inherited) and function.__module__.startswith("gpsig"):
            yield function


PUBLIC = list(dict.fromkeys(public_objects(gpsig)))
each_public_name = pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)


@each_public_name
def test_the_examples_run(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(public, globs={}):
        runner.run(example)
    assert runner.tries > 0 and runner.failures == 0


@each_public_name
def test_every_argument_is_described_and_typed(public):
    for member in [public, *own_methods(public)] if inspect.isclass(public) else [public]:
        if inspect.isclass(member) and not inspect.isfunction(member.__init__):
            continue
        text, signature = inspect.getdoc(member), inspect.signature(member)
        assert text, member
        if inspect.isclass(member):  # options may be described once, on the class that takes them
            text = "\n".join(base.__doc__ or "" for base in member.__mro__ if base.__module__.startswith("gpsig"))
        for name, parameter in signature.parameters.items():
            if name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                assert re.search(rf"^\s+{name}:", text, re.MULTILINE), (member, name)
                assert inspect.formatannotation(parameter.annotation).strip("'") != "Any", (member, name)
        # `help` prints this. A module without `from __future__ import annotations` spells out every alias.
        assert "numpy._typing" not in str(signature), member
