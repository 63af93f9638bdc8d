"""Bayesian optimisation over whole paths, on BoTorch.

Describe the allowed paths with a `PathSpace`. Then hand a function to `maximize`, or run the experiments yourself
with an `Optimizer`.
"""

from gpsig.bo import problems
from gpsig.bo.loop import maximize
from gpsig.bo.model import OutcomeModel
from gpsig.bo.optimizer import Optimizer
from gpsig.bo.plans import Plan, Prediction, Trial
from gpsig.bo.space import PathSpace

__all__ = ["Optimizer", "OutcomeModel", "PathSpace", "Plan", "Prediction", "Trial", "maximize", "problems"]
