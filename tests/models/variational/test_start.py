"""The variational model under a sum of views, whose kernel an exact model of a sample learns."""

from unittest import mock

import numpy as np
import pytest
import torch
from gpytorch import likelihoods
from gpytorch.means import LinearMean
from sklearn.metrics import log_loss
from torch.testing import assert_close

from gpsig.gp.inducing import pivots
from gpsig.models import ExactPathGP, VariationalPathGP
from gpsig.models.variational import inducing
from gpsig.models.variational.training import Trainer
from gpsig.transforms.describing import Describing

RNG = np.random.default_rng(0)
PATHS, NEW = RNG.normal(size=(80, 6, 2)).cumsum(1), RNG.normal(size=(300, 6, 2)).cumsum(1)
NOISE = RNG.normal(size=80)
VIEWS = ["start", "ending", "quantiles"]


def rise(paths):
    return paths[:, -1, 0] - paths[:, 0, 0]


Y = rise(PATHS) + 0.3 * NOISE


def made(targets=Y, **options):
    return VariationalPathGP(PATHS, targets, **{"inducing": 16, "views": VIEWS} | options)


def error(model, truth):
    return float((model.predict(NEW)[0] - torch.tensor(truth)).square().mean().sqrt())


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"views": VIEWS, "groups": np.arange(30) // 2, "covariates": NOISE[:30, None]},
        lambda: {"views": VIEWS, "likelihood": likelihoods.FixedNoiseGaussianLikelihood(torch.linspace(0.1, 1, 30))},
    ],
    ids=["default", "groups and covariates", "known noise"],
)
def test_with_every_path_inducing_it_finds_the_exact_models_answer_and_takes_no_step(options):
    exact = ExactPathGP(PATHS[:30], Y[:30], **options()).fit(calibrate=False, verbose=False)
    with mock.patch.object(Trainer, "_step") as step:
        model = VariationalPathGP(PATHS[:30], Y[:30], **options()).fit(calibrate=False, verbose=False)
    beside = {"covariates": NOISE[30:, None]} if "covariates" in options() else {}
    assert_close(model.predict(PATHS[30:], **beside), exact.predict(PATHS[30:], **beside), rtol=0, atol=2e-3)
    assert model.view_weights == pytest.approx(exact.view_weights)
    assert repr(model.relatives) == repr(exact.relatives)
    step.assert_not_called()


def test_it_says_what_its_predictions_owe_to_each_view_channel_and_stretch():
    model = made(PATHS[:, -1, 1]).fit(verbose=False)
    assert next(iter(model.view_weights)) == "last point"
    assert model.channel_relevance[1] > 0.99
    assert model.explain(NEW[:20], stretches=3).abs().mean(0).argmax() == 2


def test_few_inducing_paths_for_exact_targets_give_intervals_of_the_errors_size():
    def bumpy(paths):
        return np.sin(2 * paths[:, -1, 0]) + np.sin(paths[:, -1, 1])

    model = made(bumpy(PATHS), inducing=8).fit(verbose=False)
    mean, variance = model.predict(NEW, observation_noise=True)
    assert 1 / 3 < ((mean - torch.tensor(bumpy(NEW))) / variance.sqrt()).std() < 1


def test_pivots_pass_over_copies_until_nothing_else_is_left():
    points = torch.tensor([0.0] * 20 + [3, 6]).double()
    gram = (-(points[:, None] - points).square()).exp()
    assert sorted(points[pivots(gram, 3)].tolist()) == [0, 3, 6]
    assert sorted(pivots(gram, 22).tolist()) == list(range(22))


@pytest.mark.parametrize("learn_inducing", [None, True])
def test_steps_hold_the_kernel_and_move_inducing_paths_only_if_asked(learn_inducing):
    model = made(learn_inducing=learn_inducing, inducing_length=3, views=["path", "last point"])
    posterior = model.fit(epochs=1, verbose=False).variational_strategy
    weights, rows = model.view_weights, posterior.inducing_points
    assert rows.shape == (16, (model.features[-1].header + 3) * 3)
    model.fit(epochs=2, verbose=False)
    assert model.view_weights == pytest.approx(weights)
    assert torch.equal(posterior.inducing_points, rows) == (not learn_inducing)


def test_given_inducing_paths_stay():
    model = made(inducing=NEW[:5])
    rows = model.variational_strategy.inducing_points
    assert torch.equal(model.fit(verbose=False).variational_strategy.inducing_points, rows)


def test_a_mean_of_the_users_is_learned_in_steps():
    mean = LinearMean(12).double()
    before = mean.weights.detach().clone()
    assert error(made(mean_module=mean).fit(verbose=False), rise(NEW)) < 0.5 * rise(NEW).std()
    assert (mean.weights != before).all()


def test_an_interrupted_start_is_made_again():
    model = made()
    interruption = mock.patch("gpsig.models.variational.start.choose_inducing", side_effect=KeyboardInterrupt)
    with interruption, pytest.raises(KeyboardInterrupt):
        model.fit(verbose=False)
    assert_close(model.fit(verbose=False).predict(NEW), made().fit(verbose=False).predict(NEW))


def test_a_checkpoint_of_a_fit_with_no_steps_holds_the_kernel(tmp_path):
    first = made().fit(checkpoint=tmp_path / "run.pt", verbose=False)
    with mock.patch("gpsig.models.exact.training.train") as train:
        again = made().fit(checkpoint=tmp_path / "run.pt", verbose=False)
    assert_close(again.predict(NEW), first.predict(NEW))
    train.assert_not_called()


def test_epochs_describe_no_path_again_and_keeping_them_changes_nothing(monkeypatch):
    def fit(epochs):
        model = made(Y > 0, likelihood="bernoulli")
        with mock.patch.object(Describing, "forward", autospec=True, side_effect=Describing.forward) as describe:
            return model.fit(epochs=epochs, batch_size=40, verbose=False), describe.call_count

    (_, few), (kept, many) = fit(1), fit(4)
    assert few == many
    monkeypatch.setattr(inducing, "MOST_KEPT", 0)
    assert_close(fit(4)[0].predict_proba(NEW), kept.predict_proba(NEW))


def test_predictions_keep_their_factorisation():
    model = made().fit_posterior(verbose=False)
    model.predict(NEW[:4])
    cache = model.prediction_strategy
    model.predict(NEW[4:8])
    assert model.prediction_strategy is cache


def test_held_out_paths_make_a_classifier_surer_of_distinct_classes():
    labels, truth = (np.digitize(rise(paths), [-1, 1]) for paths in (PATHS, NEW))
    models = (made(labels, likelihood="multiclass").fit(calibrate=each, verbose=False) for each in (True, False))
    calibrated, plain = (log_loss(truth, model.predict_proba(NEW)) for model in models)
    assert calibrated < 0.9 * plain


def test_copies_do_not_vouch_for_each_others_labels():
    labels, truth = RNG.integers(2, size=30), RNG.integers(2, size=300)
    model = VariationalPathGP(PATHS[:30].repeat(3, 0), labels.repeat(3), likelihood="bernoulli", views=VIEWS)
    assert log_loss(truth, model.fit(verbose=False).predict_proba(NEW)) < np.log(2) + 0.1


def test_large_counts_start_from_their_own_level():
    class Poisson(likelihoods._OneDimensionalLikelihood):
        def forward(self, latent, *args, **kwargs):
            return torch.distributions.Poisson(latent.exp())

    counts = np.random.default_rng(1).poisson(300 * np.exp(0.15 * rise(PATHS)))
    assert error(made(counts, likelihood=Poisson()).fit(verbose=False), np.log(300) + 0.15 * rise(NEW)) < 0.05
    with pytest.raises(ValueError, match="path 3 is -1"):
        made(np.where(np.arange(80) == 3, -1, counts), likelihood=Poisson())


@pytest.mark.parametrize("unit", [1e-3, 1e3])
@pytest.mark.parametrize("make", [likelihoods.StudentTLikelihood, likelihoods.LaplaceLikelihood])
def test_heavy_tails_pass_over_outliers_in_any_unit(make, unit):
    targets = unit * np.where(np.arange(80) % 16 == 0, 15, Y)
    model = made(targets, likelihood=make()).fit(verbose=False)
    assert error(model, unit * rise(NEW)) < 0.25 * unit * rise(NEW).std()
    noise = model.predict(NEW, observation_noise=True)[1] - model.predict(NEW)[1]
    assert_close(noise, model.likelihood.forward(torch.zeros(300)).variance.detach())
