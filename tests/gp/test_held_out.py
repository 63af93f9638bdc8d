"""The closed forms for held-out relatives, against conditioning on what is left."""

import math

import pytest
import torch
from scipy.stats import norm
from torch.testing import assert_close

from gpsig.data.relatives import Relatives
from gpsig.gp import entries, gaussian, held_out
from gpsig.gp.joint import EigenBlock
from gpsig.gp.kronecker import Eigensystem

COUNT = 24
SHUFFLED = torch.randperm(COUNT, generator=torch.Generator().manual_seed(0))
RELATIVES = {
    "alone": Relatives.from_groups(SHUFFLED),
    "groups": Relatives.from_groups(SHUFFLED.double().sqrt().long()),
    "chain": Relatives(torch.stack([SHUFFLED, SHUFFLED + 7], 1)),
}


def normals(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


def covariance_matrix(size):
    return torch.cov(normals(size, 2 * size + 1))


def conditioned(covariance, residuals, known):
    weights = torch.linalg.solve(covariance[known][:, known], covariance[known])
    return residuals - weights.T @ residuals[known], (covariance - covariance[:, known] @ weights).diagonal()


@pytest.mark.parametrize("kind", RELATIVES)
def test_each_fold_is_predicted_from_the_rest(kind):
    covariance, residuals = covariance_matrix(COUNT), normals(COUNT, 2)
    root = gaussian.cholesky(covariance)
    found = held_out.leave_out(root, gaussian.whiten(root, residuals), RELATIVES[kind])
    for removed, scored in RELATIVES[kind].folds():
        errors, variance = conditioned(covariance, residuals, ~torch.isin(torch.arange(COUNT), removed))
        assert torch.allclose(found.errors[removed[scored]], errors[removed[scored]])
        assert torch.allclose(found.variance[removed[scored], 0], variance[removed[scored]])


@pytest.mark.parametrize("kind", RELATIVES)
def test_correlated_outputs_with_missing_targets(kind):
    gram, signal, noise = covariance_matrix(COUNT), covariance_matrix(3), torch.eye(3).double() + 0.5
    residuals = normals(COUNT, 3)
    residuals[::5, 1] = torch.nan
    system = Eigensystem(gram, signal, noise, residuals)
    weights = system.unrotated(system.weights)
    found = held_out.leave_out_entries(system.precision, weights, system.is_observed, RELATIVES[kind])

    covariance = torch.kron(gram, signal) + entries.block_diagonal(noise[None], COUNT)
    for removed, scored in RELATIVES[kind].folds():
        known = system.is_observed & ~torch.isin(torch.arange(COUNT), removed)[:, None]
        for ours, theirs in zip(found, conditioned(covariance, residuals.flatten(), known.flatten()), strict=True):
            expected = theirs.view(COUNT, 3).where(system.is_observed, torch.nan)
            assert torch.allclose(ours[removed[scored]], expected[removed[scored]], equal_nan=True)


@pytest.mark.parametrize("kind", RELATIVES)
def test_the_density_predicts_each_path_from_earlier_strangers(kind):
    covariance, residuals = covariance_matrix(COUNT), normals(COUNT, 2)
    starts, ends = RELATIVES[kind].spans.T
    expected = COUNT * math.log(2 * math.pi)
    for path in range(COUNT):
        errors, variance = conditioned(covariance, residuals, ends <= starts[path])
        expected += norm.logpdf(errors[path], scale=variance[path].sqrt()).sum()
    assert held_out.log_density(covariance, residuals, RELATIVES[kind]).item() == pytest.approx(expected)


def test_with_no_relatives_the_density_is_the_marginal_likelihood():
    arguments = covariance_matrix(COUNT), normals(COUNT, 2)
    assert torch.allclose(held_out.log_density(*arguments, RELATIVES["alone"]), held_out.log_density(*arguments, None))


def test_gradients():
    def both(factor, residuals):
        covariance = factor @ factor.T
        root = gaussian.cholesky(covariance)
        left_out = held_out.leave_out(root, gaussian.whiten(root, residuals), RELATIVES["chain"])
        return held_out.log_density(covariance, residuals, RELATIVES["chain"]), *left_out

    arguments = normals(COUNT, 2 * COUNT).requires_grad_(), normals(COUNT, 1).requires_grad_()
    assert torch.autograd.gradcheck(both, arguments, fast_mode=True)


def test_a_group_whose_errors_agree_counts_once():
    groups = torch.arange(COUNT) % 6
    errors = normals(6, 2)[groups]
    assert COUNT / held_out.design_effect(errors, Relatives.from_groups(groups)) == pytest.approx(6)
    assert COUNT / held_out.design_effect(errors, RELATIVES["alone"]) == pytest.approx(COUNT)
    shared = (7 - (SHUFFLED[:, None] - SHUFFLED).abs()).clamp_min(0).sum() / 7
    assert COUNT / held_out.design_effect(torch.ones(COUNT, 1), RELATIVES["chain"]) == pytest.approx(COUNT**2 / shared)


@pytest.mark.parametrize("missing", [0, 5, 30])
@pytest.mark.parametrize("spans", [[[k // 4, k // 4 + 1] for k in range(18)], [[k, k + 3] for k in range(18)]])
def test_correlated_outputs_are_held_out_as_by_dense_conditioning(spans, missing, monkeypatch):
    gram, signal, noise = (torch.randn(size, 2 * size).double().cov() for size in (18, 4, 4))
    residuals = torch.randn(72).double().index_fill(0, torch.randperm(72)[:missing], torch.nan)
    relatives = Relatives(torch.tensor(spans))
    if missing < 16:  # the entries of a fold, over which no matrix may then be made
        monkeypatch.delattr(Eigensystem, "precision")
    block = EigenBlock(gram, Eigensystem(gram, signal, noise, residuals.view(18, 4)), signal)
    errors, variance = block.leave_one_out(relatives)

    covariance = torch.kron(gram, signal) + torch.kron(torch.eye(18), noise)
    for removed, scored in relatives.folds():
        known = ~torch.isin(torch.arange(72) // 4, removed) & ~residuals.isnan()
        gain = torch.linalg.solve(covariance[known][:, known], covariance[known]).T
        left = (covariance - gain @ covariance[known]).diagonal().where(~residuals.isnan(), torch.nan)
        for found, expected in (errors, residuals - gain @ residuals[known]), (variance, left):
            assert_close(found[removed[scored]], expected.view(18, 4)[removed[scored]], equal_nan=True)
