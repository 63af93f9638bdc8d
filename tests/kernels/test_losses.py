"""The MMD and the score, against their definitions and pySigLib."""

import itertools
import re
import runpy

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel

from gpsig import mmd_test, signature_kernel, signature_mmd, signature_score
from tests.support.folders import ROOT
from tests.support.oracles import assert_all_close, polyline, walks, with_gradients

CONVERGED = {"method": "polynomial", "order": 16}


def test_values_and_gradients_are_pysiglibs():
    pysiglib = pytest.importorskip("pysiglib")
    from pysiglib import torch_api

    x, y = walks(4, 7, 2).requires_grad_(), walks(3, 5, 2).requires_grad_()
    lift, options = RBFKernel().double().initialize(lengthscale=1.0), {"static_kernel": pysiglib.RBFKernel(2)}
    pairs = [
        (signature_mmd(x, y, lift), torch_api.sig_mmd(x, y, **options, **CONVERGED)),
        (signature_score(x, y, lift, repulsion=0.7), torch_api.sig_score(x, y, lam=0.7, **options, **CONVERGED)),
    ]
    for ours, theirs in pairs:
        assert_all_close(with_gradients(ours, x, y), with_gradients(theirs, x, y), 1e-6)


def test_ragged_lists_pair_by_pair():
    x, y = ([walks(length, 2).numpy() for length in lengths] for lengths in ((4, 1, 9), (6, 3)))
    options = {"static_kernel": RBFKernel(), "order": 2, "normalize": True}

    def mean(pairs):
        return np.mean([signature_kernel(u, v, **options) for u, v in pairs])

    within_x, within_y = (mean(itertools.permutations(paths, 2)) for paths in (x, y))
    expected = within_x + within_y - 2 * mean(itertools.product(x, y))
    scores = [within_x - 2 * mean(itertools.product(x, [path])) for path in y]
    assert signature_mmd(x, y, **options) == pytest.approx(expected, abs=1e-12)
    assert signature_score(x, y, **options) == pytest.approx(scores, abs=1e-12)
    assert signature_score(x, y[1], **options) == pytest.approx(scores[1], abs=1e-12)
    assert mmd_test(x, y, static_kernel=RBFKernel(), augment=False).statistic == pytest.approx(expected, abs=1e-12)


def test_each_observed_path_may_have_its_own_samples():
    samples, observed = walks(2, 3, 5, 2), walks(2, 6, 2)
    for loss, others in ((signature_score, observed), (signature_mmd, samples.flip(0))):
        expected = [loss(own, other, order=2) for own, other in zip(samples, others, strict=True)]
        assert_all_close([loss(samples, others, order=2)], [torch.stack(expected)])


def test_a_huge_diagonal_costs_no_digits():
    crossed = torch.stack([polyline((0, 0), (2e4, 0)), polyline((0, 0), (0, 2e4))])
    assert signature_mmd(crossed, torch.zeros(2, 1, 2), order=2) == 0


def test_refusals():
    x = walks(2, 4, 2)
    with pytest.raises(ValueError, match="y needs at least two paths for an unbiased estimate, but has 1"):
        signature_mmd(x, x[:1])
    with pytest.raises(ValueError, match="samples needs at least two"):
        signature_score(x[:1], x)
    with pytest.raises(ValueError, match="repulsion must be at least 0"):
        signature_score(x, x, repulsion=-1)


def test_the_example_learns_to_draw_rough_paths(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/generator.py"))["main"](tmp_path, steps=200, seed=0)
    before, after = np.array(re.findall(r"p = (\S+), H = (\S+)", capsys.readouterr().out), float)
    assert before[0] < 0.01 < after[0]
    assert before[1] == pytest.approx(0.5, abs=0.05) and after[1] == pytest.approx(0.25, abs=0.05)
    assert (tmp_path / "generator.png").exists()
