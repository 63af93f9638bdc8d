"""The README's and the manual's code runs, and their tables are true."""

import re
import runpy

import gpytorch
import pytest
import torch

from gpsig import signature_gram
from gpsig.transforms import LeadLag, TimeGrid
from tests.support.folders import ROOT
from tests.support.oracles import assert_all_close, walks

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]
STATIC_KERNELS = (ROOT / "docs/other-libraries.md").read_text("utf-8").split("## Static kernels")[1]
CONVERGED = {"method": "polynomial", "order": 20}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), namespace)


def test_the_generated_tables_are_up_to_date():
    with_tables = runpy.run_path(str(ROOT / "benchmarks/tables.py"))["with_tables"]
    for page in ROOT.glob("docs/*.md"):
        assert page.read_text("utf-8") == with_tables(page.read_text("utf-8")), "Run benchmarks/tables.py"


@pytest.mark.parametrize(("theirs", "ours"), re.findall(r"^\| `(.+)` \| `(.+)` \|$", STATIC_KERNELS, re.MULTILINE))
def test_the_table_of_static_kernels(theirs, ours):
    pysiglib = pytest.importorskip("pysiglib")
    values = {"sigma": 1.7, "alpha": 0.8, "scale": 0.6, "gamma": 0.4, "degree": 2}
    x, y = walks(3, 8, 2, scale=0.7), walks(4, 6, 2, scale=0.7)
    expected = pysiglib.sig_kernel_gram(x, y, static_kernel=eval(theirs, vars(pysiglib) | values), **CONVERGED)
    assert_all_close([signature_gram(x, y, eval(ours, vars(gpytorch.kernels) | values))], [expected], 1e-6)


def test_sigkernels_rbf_formula():
    def rbf(u, v, sigma=1.7):
        return torch.exp(-torch.cdist(u, v).square() / sigma)

    x, ours = walks(3, 8, 2), gpytorch.kernels.RBFKernel().double().initialize(lengthscale=(1.7 / 2) ** 0.5)
    assert_all_close([signature_gram(x, None, ours)], [signature_gram(x, None, rbf)], 1e-7)


@pytest.mark.parametrize(
    ("option", "transform"), [("time_aug", TimeGrid(8)), ("lead_lag", LeadLag()), ("normalize", torch.nn.Identity())]
)
def test_the_table_of_options(option, transform):
    pysiglib = pytest.importorskip("pysiglib")
    x, y = walks(3, 8, 2), walks(4, 8, 2)
    expected = pysiglib.sig_kernel_gram(x, y, **{option: True}, **CONVERGED)
    assert_all_close([signature_gram(transform(x), transform(y), normalize=option == "normalize")], [expected], 1e-6)


def test_pysiglib_adds_time_after_lead_lag():
    pysiglib = pytest.importorskip("pysiglib")
    x, y = walks(3, 8, 2), walks(4, 8, 2)
    expected = pysiglib.sig_kernel_gram(x, y, time_aug=True, lead_lag=True, **CONVERGED)
    transform = torch.nn.Sequential(LeadLag(), TimeGrid(2 * 8 - 1))
    assert_all_close([signature_gram(transform(x), transform(y))], [expected], 1e-6)
