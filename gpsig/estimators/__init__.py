"""scikit-learn estimators on whole paths, which need no tuning."""

from gpsig.estimators.classifier import SignatureGPClassifier
from gpsig.estimators.features import SignatureFeatures
from gpsig.estimators.regressor import SignatureGPRegressor

__all__ = ["SignatureFeatures", "SignatureGPClassifier", "SignatureGPRegressor"]
