import pickle

import matplotlib.pyplot as plt
import pytest

import gpsig
from gpsig import plots
from tests.devices.problems import GROUPS, LABELS, MISSING_OUTPUTS, RAGGED, TABLE, TIMES, on
from tests.support.estimator_data import through_inducing

pytestmark = pytest.mark.cuda

ESTIMATORS = {
    "classifier": (gpsig.SignatureGPClassifier, LABELS),
    "regressor": (gpsig.SignatureGPRegressor, MISSING_OUTPUTS),
}


@pytest.mark.parametrize("has_everything", [False, True], ids=["paths alone", "everything"])
@pytest.mark.parametrize("is_exact", [True, False], ids=["exact", "variational"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_and_its_copies(name, is_exact, has_everything, assert_same_on_the_card, monkeypatch, tmp_path):
    if not is_exact:
        through_inducing(monkeypatch, 20, 16)
    kind, targets = ESTIMATORS[name]
    beside = {"covariates": TABLE, "times": TIMES} if has_everything else {}
    for_fit = {"groups": GROUPS, "sample_weight": 1 + GROUPS % 2} if has_everything else {}
    few = {key: values[:3] for key, values in beside.items()}

    def predict(estimator):
        if name == "classifier":
            return estimator.predict_proba(RAGGED[:3], **few)
        return estimator.predict(RAGGED[:3], return_std=True, **few)

    def use(device):
        options = {"static_kernel": gpsig.MaternKernel(1.2)} if has_everything else {}
        estimator = kind(device=device, steps=1, random_state=0, **options)
        estimator.fit(on(device, RAGGED), targets, **beside, **for_fit)
        estimator.save(tmp_path / "estimator.pt")
        loaded = [kind.load(tmp_path / "estimator.pt", device=place) for place in ("cpu", device)]
        predictions = map(predict, [estimator, *loaded, pickle.loads(pickle.dumps(estimator))])
        return [*predictions, estimator.channel_relevance_, estimator.explain(RAGGED[:3], **few)]

    assert_same_on_the_card(use)


def test_an_explanation_is_drawn(assert_same_on_the_card, plain_layout):
    def use(device):
        classifier = gpsig.SignatureGPClassifier(device=device, steps=0, views=None, random_state=0)
        classifier.fit(RAGGED, LABELS, times=TIMES)
        _, axes = plt.subplots()
        plots.plot_explanation(classifier, RAGGED[4], times=[TIMES[4]], stretches=2, ax=axes)
        return [line.get_xydata() for line in axes.lines]

    assert_same_on_the_card(use)


def test_features(assert_same_on_the_card):
    def use(device):
        transformer = gpsig.SignatureFeatures(8, device=device, random_state=0)
        features = transformer.fit_transform(on(device, RAGGED))
        again = pickle.loads(pickle.dumps(transformer)).transform(RAGGED)
        return [features @ features.T, again @ again.T]  # each feature's sign is arbitrary

    assert_same_on_the_card(use)
