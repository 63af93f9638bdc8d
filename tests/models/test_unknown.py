"""What was not measured is unknown, and may itself tell something. Time is time."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel
from torch.testing import assert_close

import gpsig
from gpsig import SignatureGPClassifier, SignatureGPRegressor
from gpsig.models import ExactPathGP, VariationalPathGP
from tests.support.path_data import LONE_SIGNATURE

rng = np.random.default_rng(0)
WALKS = rng.normal(size=(240, 12, 2)).cumsum(1)
ENDS = WALKS[:, -1, 0] + rng.normal(0, 0.1, 240)
GAPPY = np.where(rng.random(WALKS.shape) < 0.3, np.nan, WALKS)
GAPPY[:, -1, 0] = WALKS[:, -1, 0]
GAPPY[::4, :, 1] = np.nan
FEW = {"views": ["quarters", "ending", "sampling"]}


def predictor(kind, paths, targets, **beside):
    """Gives the mean and the standard deviation."""
    if kind is SignatureGPRegressor:
        fitted = kind(**FEW).fit(paths, targets, **beside)
        return lambda new, **beside: fitted.predict(new, return_std=True, **beside)
    model = kind(paths, targets, **FEW, **beside).fit(verbose=False)

    def predict(new, **beside):
        mean, variance = model.predict(new, observation_noise=True, **beside)
        return mean.numpy(), variance.sqrt().numpy()

    return predict


@pytest.mark.parametrize("kind", [ExactPathGP, VariationalPathGP, SignatureGPRegressor])
def test_a_dead_sensor_widens_the_interval_by_what_it_was_worth(kind):
    predict = predictor(kind, WALKS[:60], ENDS[:60])
    _, usual = predict(WALKS[60:])
    for steps in 4, 12:
        dead = WALKS[60:].copy()
        dead[:, -steps:, 0] = np.nan
        mean, std = predict(dead)
        assert np.mean(abs(mean - ENDS[60:]) < 1.645 * std) > 0.8
        assert 0.9 < np.median(std) / steps**0.5 < 1.7  # over a walk's own spread, before it is calibrated
    idle = WALKS[60:].copy()
    idle[..., 1] = np.nan
    assert np.median(predict(idle)[1]) < 2 * np.median(usual)


def test_a_ramp_goes_on_rising_where_it_was_not_measured():
    rates = np.linspace(0.2, 2, 30)
    paths = np.stack([rates[:, None] * np.linspace(0, 1, 20), WALKS[:30, :1, 1].repeat(20, 1)], -1)
    dead = paths[[25]].copy()
    dead[:, 8:, 0] = np.nan
    assert predictor(ExactPathGP, paths, rates)(dead)[0] == pytest.approx(rates[25], abs=0.05)


@pytest.mark.parametrize("kind", [ExactPathGP, VariationalPathGP, SignatureGPRegressor])
def test_gaps_and_absent_channels_train_and_a_path_does_not_depend_on_its_batch(kind):
    predict = predictor(kind, GAPPY[:60], ENDS[:60])
    assert np.sqrt(np.mean((predict(GAPPY[60:])[0] - ENDS[60:]) ** 2)) < 0.25
    whole = np.array(predict(GAPPY[:60]))
    assert_close(np.array(predict(GAPPY[[8, 3]])), whole[:, [8, 3]], rtol=1e-6, atol=1e-6)
    assert_close(np.array(predict(GAPPY[:60].astype(np.float32))), whole, rtol=1e-3, atol=1e-3)


def test_how_often_a_channel_was_measured_can_be_the_signal():
    paths = np.stack([WALKS[:160, :, 0], WALKS[:160, :1, 1].repeat(12, 1)], -1)
    is_ill = np.arange(160) % 2 == 0
    paths[:, 1:, 1][rng.random((160, 11)) < np.where(is_ill, 0.2, 0.9)[:, None]] = np.nan
    classifier = SignatureGPClassifier(**FEW).fit(paths[:80], is_ill[:80])
    assert classifier.score(paths[80:], is_ill[80:]) > 0.9
    assert next(iter(classifier.view_weights_)) == "sampling"


@pytest.mark.parametrize("kind", [ExactPathGP, SignatureGPRegressor])
@pytest.mark.parametrize("missing_in_training", [False, True])
@pytest.mark.parametrize("categories", [False, True])
def test_a_missing_covariate_widens_the_interval_by_what_it_was_worth(kind, missing_in_training, categories):
    doses = np.random.default_rng(1).choice([-3.0, 3.0], 240)
    facts = pd.DataFrame({"dose": np.where(doses > 0, "high", "low") if categories else doses})
    unknown = facts.mask(np.arange(240)[:, None] % 8 == 0)
    training = unknown if missing_in_training else facts
    predict = predictor(kind, WALKS[:64], (ENDS + doses)[:64], covariates=training[:64])
    mean, std = predict(WALKS[64:], covariates=unknown[64:])
    assert np.median(std[::8]) == pytest.approx(3, rel=0.6) and np.median(std[1::8]) < 0.5
    assert (abs(mean - (ENDS + doses)[64:])[::8] < 3 * std[::8]).all()


def test_a_model_with_gaps_is_saved_cut_moved_and_differentiated(tmp_path):
    model = ExactPathGP(GAPPY[:20], ENDS[:20], views=["path", "quarters", "ending"]).eval()
    expected = model.predict(GAPPY[20:24])
    model.save(tmp_path / "model.pt")
    assert_close(ExactPathGP.load(tmp_path / "model.pt").predict(GAPPY[20:24]), expected)
    assert_close(model.posterior(model.pack(GAPPY[20:24])).mean[:, 0], expected[0])
    assert model.explain(GAPPY[20:22], stretches=2).isfinite().all() and model.channel_relevance.isfinite().all()

    rows = model.pack(GAPPY[20:24]).requires_grad_()
    model(rows).mean.sum().backward()
    assert (rows.grad.view(4, 12, 2) != 0).tolist() == (~np.isnan(GAPPY[20:24])).tolist()
    assert_close(model.float().predict(GAPPY[20:24])[0].double(), expected[0], rtol=1e-3, atol=1e-3)

    known_start = np.concatenate([WALKS[:24, :1], GAPPY[:24, 1:]], 1)
    early = ExactPathGP(known_start[:20], ENDS[:20], **FEW).until(5, steps=1, verbose=False)
    changed = known_start[20:].copy()
    changed[:, 6:] += 5
    assert_close(early.predict(changed), early.predict(known_start[20:]))


def test_the_state_of_one_signature_kernel_finds_its_gaps_filled():
    paths = GAPPY[1:40:2]
    lone = ExactPathGP(paths, ENDS[1:40:2], **LONE_SIGNATURE)
    model = ExactPathGP(paths, ENDS[1:40:2])
    model.load_state_dict(lone.state_dict())
    assert_close(model.predict(GAPPY[41:44]), lone.predict(GAPPY[41:44]))


@pytest.mark.parametrize("options", [LONE_SIGNATURE, {"static_kernel": RBFKernel()}, {"transform": torch.nn.Tanh()}])
def test_a_kernel_that_cannot_know_what_is_unknown_refuses_it(options):
    with pytest.raises(ValueError, match=r"Path 0 has no value in channel 1.*default kernel"):
        ExactPathGP(GAPPY[:8], ENDS[:8], **options)
    with pytest.raises(ValueError, match=r"covariate 0 of path 2 is missing"):
        ExactPathGP(WALKS[:3], ENDS[:3], covariates=[1, 2, np.nan], **options)


def test_what_no_training_path_has_is_refused():
    with pytest.raises(ValueError, match="No training path has a value in channel 1"):
        ExactPathGP(GAPPY[:20:4], ENDS[:5])
    with pytest.raises(ValueError, match="'dose' is missing for every path"):
        ExactPathGP(WALKS[:2], ENDS[:2], covariates={"dose": [np.nan] * 2})


def test_the_same_curve_logged_more_densely_gets_the_same_prediction():
    times = np.sort(rng.uniform(0, 10, (44, 12)), axis=1)
    more = [np.sort(np.r_[own, rng.uniform(own[0], own[-1], 30)]) for own in times[40:]]
    denser = [
        np.stack([np.interp(new, own, channel) for channel in path.T], 1)
        for new, own, path in zip(more, times[40:], WALKS[40:], strict=False)
    ]
    regressor = SignatureGPRegressor(steps=0, random_state=0).fit(WALKS[:40], WALKS[:40].max((1, 2)), times=times[:40])
    expected = regressor.predict(WALKS[40:44], times=times[40:], return_std=True)
    assert_close(regressor.predict(denser, times=more, return_std=True), expected, rtol=1e-6, atol=1e-6)


def test_every_sample_of_a_coarse_clock_counts_and_a_pair_is_a_jump():
    paths = np.zeros((40, 12))
    paths[:, 5] = heights = rng.uniform(size=40)
    times = np.arange(12) // 4
    predict = predictor(ExactPathGP, paths[:30], heights[:30], times=times)
    assert_close(predict(paths[30:], times=times)[0], heights[30:], rtol=0, atol=0.01)

    model = ExactPathGP(paths, heights, times=np.arange(12), views=["profile"])
    jump, steep = (model.predict([[0, 0, 1, 1]], times=[0, 5, 5 + wait, 11]) for wait in (0, 1e-9))
    assert_close(jump, steep)


def test_an_index_of_uneven_dates_asks_and_one_of_months_does_not():
    dates = pd.to_datetime(["2025-01-01", "2025-01-02", "2025-01-09"])
    log = pd.DataFrame({"x": [1.0, 2, 3]}, dates)
    long = pd.concat({"a": log}, names=["id", "when"])
    with pytest.raises(ValueError, match=r"86400 to 604800 seconds apart.*rename_axis"):
        gpsig.pack([log])
    for paths in long, [long], log.rename_axis("when").T:
        with pytest.raises(ValueError, match="pass times='when'"):
            gpsig.pack(paths)
    with pytest.raises(ValueError, match="seconds apart"):  # each is even, at its own rate
        gpsig.pack([log.set_axis(pd.date_range("2025", periods=3, freq=rate)) for rate in ("1min", "5min")])
    assert gpsig.pack([log.set_axis(pd.date_range("2025", periods=3, freq="MS"))]).tolist() == [[1, 2, 3]]


def test_a_tables_last_row_with_a_time_and_no_value_is_not_padding():
    assert gpsig.pack([pd.DataFrame({"t": [0, 48], "x": [1, np.nan]})], times="t").tolist() == [[0, 1, 48, 1]]
    assert gpsig.pack([[1, np.nan]], times=[0, 48]).tolist() == [[0, 1]]


def test_a_tag_and_value_export_is_told_to_pivot():
    log = pd.DataFrame({"batch": list("aabb"), "t": [0.0, 1.0] * 2, "tag": ["pH", "temp"] * 2, "value": 1.0})
    with pytest.raises(ValueError, match=r"pivot\(columns='tag', values='value'\)"):
        gpsig.pack(log.set_index(["batch", "t"]), times="t")


def test_a_classifier_is_unsure_without_the_channel_that_decides():
    rose = WALKS[:, -1, 0] > 0
    classifier = SignatureGPClassifier(random_state=0).fit(WALKS[:60], rose[:60])
    absent = WALKS[60:].copy()
    absent[..., 0] = np.nan
    assert (
        classifier.predict_proba(absent).max(1).mean() < 0.7 < 0.9 < classifier.predict_proba(WALKS[60:]).max(1).mean()
    )


def walks_and_late_rises(count, seed):
    rng = np.random.default_rng(seed)
    paths = rng.normal(size=(count, 40, 2)).cumsum(1)
    return paths, paths[:, 30:, 0].mean(1) - paths[:, 20:30, 0].mean(1) + rng.normal(0, 0.2, count)


def test_a_gap_in_the_phase_that_decides_the_target_leaves_the_intervals_honest():
    model = ExactPathGP(*walks_and_late_rises(100, 0)).fit(verbose=False)
    new, truth = walks_and_late_rises(300, 1)
    early, late = new.copy(), new.copy()
    early[:, 2:10, 0] = late[:, 30:, 0] = np.nan
    low, high = model.quantiles(late, [0.05, 0.95]).numpy().T
    assert ((low < truth) & (truth < high)).mean() > 0.85
    squares = []
    for paths in new, late:
        mean, variance = (each.numpy() for each in model.predict(paths, observation_noise=True))
        squares.append(np.mean((mean - truth) ** 2 / variance))
    assert 0.5 < squares[1] / squares[0] < 2
    # Ten steps of a walk that were not seen add 385 / 100 to the variance of their mean.
    assert variance.mean() > 3.85
    assert model.predict(early)[1].mean() < 0.3 * 3.85


def test_a_classifier_is_not_too_sure_when_its_sensor_stops_partway():
    paths, rises = walks_and_late_rises(100, 0)
    classifier = SignatureGPClassifier(random_state=0).fit(paths, rises > 0)
    new, truth = walks_and_late_rises(300, 1)
    new[:, 30:, 0] = np.nan
    assert classifier.predict_proba(new).max(1).mean() < classifier.score(new, truth > 0) + 0.05


def test_uneven_dates_that_are_still_text_ask_too():
    stamps = ["2026-03-01 00:00", "2026-03-01 00:05", "2026-03-01 07:00"]
    log = pd.DataFrame({"level": range(6)}, pd.MultiIndex.from_product([["A", "B"], stamps], names=["id", "stamp"]))
    with pytest.raises(ValueError, match="times='stamp'"):
        gpsig.pack(log)
