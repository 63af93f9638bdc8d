"""Counts, outliers, quantiles under any likelihood, and streams in a bad order."""

import numpy as np
import pytest
import torch
from gpytorch import likelihoods
from numpy.testing import assert_allclose
from scipy import integrate, stats

from gpsig.models import ExactPathGP, VariationalPathGP

rng = np.random.default_rng(0)
PATHS = rng.normal(size=(260, 6, 2)).cumsum(1)
RISE = (PATHS[:, -1, 0] - PATHS[:, 0, 0]) / 5**0.5
QUICK = {"views": ["start", "ending"], "inducing": 24}
ONE_KERNEL = {"views": ["path"], "length": None, "inducing": 24}


def rmse(predicted, truth):
    return np.sqrt(np.mean((np.asarray(predicted) - truth) ** 2))


@pytest.mark.parametrize(
    ("level", "slope", "options", "most"),
    [(1, 1, QUICK, 0.2), (3e4, 2, QUICK, 0.05), (3e3, 1, ONE_KERNEL, 0.3)],
)
def test_counts_of_any_size(level, slope, options, most):
    log_rates = np.log(level) + slope * RISE
    counts = np.random.default_rng(1).poisson(np.exp(log_rates))
    model = VariationalPathGP(PATHS[:200], counts[:200], likelihood="poisson", **options).fit(verbose=False)
    assert rmse(model.predict(PATHS[200:])[0], log_rates[200:]) < most
    low, high = model.quantiles(PATHS[200:], [0.05, 0.95]).numpy().T
    assert ((low <= counts[200:]) & (counts[200:] <= high)).mean() > 0.8


@pytest.mark.parametrize("unit", [1e-4, 1e5])
def test_outliers_do_not_bend_the_fit(unit, tmp_path):
    draws = np.random.default_rng(2)
    targets = RISE + 0.05 * draws.normal(size=260) + (draws.random(260) < 0.1) * draws.normal(0, 8, 260)
    model = VariationalPathGP(PATHS[:200], unit * targets[:200], likelihood="student_t", **QUICK).fit(verbose=False)
    assert rmse(model.predict(PATHS[200:])[0] / unit, RISE[200:]) < 0.05
    model.save(tmp_path / "model.pt")
    assert_allclose(
        VariationalPathGP.load(tmp_path / "model.pt").quantiles(PATHS[:2], [0.1]), model.quantiles(PATHS[:2], [0.1])
    )


@pytest.mark.parametrize(
    ("likelihood", "targets", "given"),
    [
        ("student_t", RISE, lambda f, own: stats.t(own.deg_free.item(), f, (own.noise.sqrt() * own.scale).item())),
        (likelihoods.LaplaceLikelihood(), RISE, lambda f, own: stats.laplace(f, own.noise.sqrt().item())),
        ("poisson", np.rint(np.exp(RISE)), lambda f, own: stats.poisson(np.exp(f))),
        (
            likelihoods.BetaLikelihood(),
            stats.norm.cdf(RISE),
            lambda f, own: stats.beta(*(1 + own.scale.item() / (1 + np.exp([-f, f])))),
        ),
    ],
)
def test_quantiles_and_moments_are_those_of_the_integral(likelihood, targets, given):
    model = VariationalPathGP(PATHS[:30], targets[:30], likelihood=likelihood, **QUICK)
    model.mean_module.constant = 1.0
    mean, variance = (part.item() for part in model.predict(PATHS[-1:]))

    def average(of):
        points = np.linspace(-8, 8, 101)
        values = [of(given(mean + variance**0.5 * point, model.likelihood)) for point in points]
        return integrate.simpson(values * stats.norm.pdf(points), x=points)

    (quantile,) = model.quantiles(PATHS[-1:], [0.8])[0].tolist()
    if likelihood == "poisson":
        assert average(lambda law: law.cdf(quantile - 1)) < 0.8 <= average(lambda law: law.cdf(quantile))
    else:
        assert average(lambda law: law.cdf(quantile)) == pytest.approx(0.8, abs=5e-3)
    expected = average(lambda law: law.mean())
    moments = expected, average(lambda law: law.var() + (law.mean() - expected) ** 2)
    assert_allclose(torch.cat(model.predict(PATHS[-1:], observation_noise=True)), moments, rtol=1e-3)


@pytest.mark.parametrize("kind", [ExactPathGP, VariationalPathGP])
@pytest.mark.parametrize("targets", [RISE[:20], RISE[:20, None], PATHS[:20, -1]])
def test_gaussian_quantiles_are_shaped_like_the_targets(kind, targets):
    model = kind(PATHS[:20], targets, views=["ending"])
    mean, variance = (part[..., None] for part in model.predict(PATHS[20:25], observation_noise=True))
    assert_allclose(
        model.quantiles(PATHS[20:25], [0.1, 0.5, 0.7]), stats.norm(mean, variance.sqrt()).ppf([0.1, 0.5, 0.7])
    )


@pytest.mark.parametrize("likelihood", ["poisson", "student_t"])
def test_several_outputs(likelihood):
    targets = np.rint(np.exp(np.c_[3 + RISE, 5 - RISE] / (1 if likelihood == "poisson" else 2)))
    model = VariationalPathGP(PATHS[:200], targets[:200], likelihood=likelihood, **QUICK).fit(verbose=False)
    medians = model.quantiles(PATHS[200:], [0.5])[..., 0].numpy()
    assert (np.median(abs(medians - targets[200:]), axis=0) < 0.2 * targets.std(0)).all()


@pytest.mark.parametrize("levels", [0.5, [], [0, 0.5], [95]])
def test_levels_are_a_list_of_chances(levels):
    with pytest.raises(ValueError, match="levels must be"):
        ExactPathGP(PATHS[:5], RISE[:5], views=["ending"]).quantiles(PATHS[:1], levels)


@pytest.mark.parametrize("count", [-1, 2.5])
def test_what_is_no_count_is_named(count):
    with pytest.raises(ValueError, match="path 3"):
        VariationalPathGP(PATHS[:5], [1, 0, 2, count, 1], likelihood="poisson", **QUICK)


def test_classes_have_no_quantiles():
    with pytest.raises(ValueError, match="predict_proba"):
        VariationalPathGP(PATHS[:9], RISE[:9] > 0, likelihood="bernoulli", **QUICK).quantiles(PATHS[:1], [0.5])


@pytest.mark.parametrize("edges", [[-0.5, 0.5], [1.0]])
def test_a_stream_that_is_sorted_by_class_is_refused(edges):
    labels = np.digitize(np.tile(RISE, 4), edges)
    paths = np.tile(PATHS, (4, 1, 1))

    def fit(order):
        model = VariationalPathGP(PATHS[:40], labels[:40], likelihood="multiclass", **QUICK)
        return model.fit([(paths[rows], labels[rows]) for rows in np.split(order, 40)], epochs=1, verbose=False)

    with pytest.raises(ValueError, match="Shuffle"):
        fit(labels.argsort(kind="stable"))
    assert (fit(np.arange(1040)).predict_proba(PATHS).argmax(1).numpy() == labels[:260]).mean() > 0.85


@pytest.mark.parametrize("inducing", [64, 256])
def test_a_thousand_classes_are_refused_if_they_would_not_fit(inducing, monkeypatch):
    monkeypatch.setattr("gpsig.runtime.memory.free_memory", lambda device: 5 * 10**8)
    options = {"likelihood": "multiclass", "views": ["ending"], "inducing": inducing}
    with pytest.raises(MemoryError, match=r"1,000 classes.* Lower inducing"):
        VariationalPathGP(PATHS, np.arange(260), classes=range(1000), **options).fit(verbose=False)


def test_one_huge_outlier_sets_no_scale():
    targets = np.r_[99999, rng.normal(RISE[1:150], 0.1)]
    model = VariationalPathGP(PATHS[:150], targets, likelihood="student_t", **QUICK).fit(verbose=False)
    low, high = model.quantiles(PATHS[150:], [0.05, 0.95]).T
    assert (high - low).median() < 0.6 and np.std(model.predict(PATHS[150:])[0].numpy() - RISE[150:]) < 0.1


def test_the_intervals_of_a_rare_events_rate_hold():
    inside = []
    for seed in range(3):
        counts = np.random.default_rng(seed).poisson(np.exp(0.8 * RISE[:150] - 2.5))
        model = VariationalPathGP(PATHS[:150], counts, likelihood="poisson").fit(verbose=False)
        mean, variance = (part.numpy() for part in model.predict(PATHS[150:]))
        inside.append(np.abs(mean - (0.8 * RISE[150:] - 2.5)) < 1.645 * variance**0.5)
    assert np.mean(inside) > 0.8


def test_a_short_stream_is_checked_too_and_an_error_names_its_batch():
    order = RISE[:240].argsort()
    batches = list(zip(PATHS[order].reshape(6, 40, 6, 2), (RISE[order] > 0).reshape(6, 40), strict=True))
    with pytest.raises(ValueError, match="sorted by class") as caught:
        VariationalPathGP(PATHS[:60], RISE[:60] > 0, likelihood="bernoulli", **QUICK).fit(batches, verbose=False)
    assert "batch 3 of the stream" in caught.value.__notes__[0]
