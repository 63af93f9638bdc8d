"""Gaps, novelty and running paths on a card."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gpsig.models import ExactPathGP, RunningPathGP

pytestmark = pytest.mark.cuda

rng = np.random.default_rng(0)
PATHS = torch.tensor(rng.normal(size=(12, 5, 2)).cumsum(1))
TARGETS = PATHS[:, -1, 0].clone()
PATHS[::3, 2:, 1] = torch.nan
PATHS[1, :, 0] = torch.nan
BESIDE = {"times": [0, 1, 1, 1, 4], "covariates": np.r_[np.nan, rng.normal(size=11)]}


@pytest.mark.parametrize("kind", [ExactPathGP, RunningPathGP])
def test_a_card_gives_the_cpus_answers_for_records_with_gaps(kind):
    def answers(paths):
        model = kind(paths, TARGETS, views=["path", "ending", "sampling"], **BESIDE).fit(steps=1, verbose=False)
        effects = [model.explain(paths, stretches=2, **BESIDE)] if kind is ExactPathGP else []
        return [*model.predict(paths, **BESIDE), model.novelty(paths.flip(2), **BESIDE), *effects]

    on_card = answers(PATHS.cuda())
    assert all(each.is_cuda for each in on_card)
    assert_close(on_card, answers(PATHS), rtol=1e-5, atol=1e-5, check_device=False)
