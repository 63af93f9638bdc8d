"""The default kernel, which is a sum over views, and its fit."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from gpytorch.kernels import RBFKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from sklearn.gaussian_process.kernels import RationalQuadratic
from sklearn.metrics import r2_score
from torch.testing import assert_close

import gpsig
from gpsig.models import ExactPathGP
from gpsig.transforms import Lags
from tests.support.path_data import LONE_SIGNATURE

rng = np.random.default_rng(0)
WALKS = rng.normal(size=(90, 9, 2)).cumsum(1)
RAGGED = [rng.normal(size=(length, 2)).cumsum(0) for length in (1, 2, 5, 23, 24, 25, 60, 200)]
ENDS = WALKS[:, -1, 0]


def shaken(kernel):
    for parameter in kernel.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return kernel


def test_one_view_is_a_sum_of_scikit_learns_kernels():
    ends = WALKS[:30, -1]
    standardised = (ends - ends.mean(0)) / ends.std(0)
    variances = ends.var(0) / WALKS[:30].var((0, 1))
    faded = standardised * variances / (variances + 0.01 * np.median(variances) + 1e-6)

    def parts(u):
        return u @ u.T + RationalQuadratic(np.sqrt(0.5), alpha=1)(u)

    expected = (parts(faded / np.sqrt(2)) + (parts(faded[:, :1]) + parts(faded[:, 1:])) / 2) / 4
    kernel = gpsig.default_kernel(WALKS[:30], views=["last point"])
    assert_close(kernel(gpsig.pack(WALKS[:30])).to_dense(), torch.tensor(expected))


@pytest.mark.parametrize("channels", [1, 2, 19])
def test_a_gram_is_a_covariance_whatever_the_padding_and_the_batch(channels, monkeypatch):
    paths = [rng.normal(size=(len(path), channels)).cumsum(0) for path in RAGGED]
    kernel = shaken(gpsig.default_kernel(paths))
    rows = gpsig.pack(paths)
    gram = kernel(rows).to_dense()
    assert torch.linalg.eigvalsh(gram).min() > 0
    assert_close(kernel(rows, diag=True), gram.diagonal())
    assert_close(kernel(rows, rows.flip(0), diag=True), gram.flip(1).diagonal())
    alone = [kernel.base_kernel(gpsig.pack([path]), rows).to_dense() for path in paths]
    assert_close(kernel.outputscale * torch.cat(alone), gram)

    slopes = torch.autograd.grad(gram.square().sum(), [*kernel.parameters()])
    monkeypatch.setattr("gpsig.kernels.views._ENTRIES_AT_ONCE", 1)
    monkeypatch.setattr("gpsig.transforms.describing._NUMBERS_AT_ONCE", 1)
    in_pieces = kernel(rows.requires_grad_()).to_dense()
    assert_close(in_pieces, gram)
    assert_close(torch.autograd.grad(in_pieces.square().sum(), [*kernel.parameters()]), slopes)


def test_gradients_in_a_path_and_its_times():
    times = np.sort(rng.uniform(size=(12, 30)))
    paths = rng.normal(size=(12, 30, 1)).cumsum(1)
    kernel = shaken(gpsig.default_kernel(paths, times=times))
    rows = gpsig.pack(paths, times=times)
    assert torch.autograd.gradcheck(lambda row: kernel(row, rows[1:4]).to_dense(), rows[:1].clone().requires_grad_())


def test_each_member_of_a_batch_has_parameters_of_its_own():
    kernel = shaken(gpsig.default_kernel(WALKS[:20], batch_shape=[3]))
    rows = gpsig.pack(WALKS[:6])
    grams = kernel(rows).to_dense()
    assert not torch.allclose(grams[0], grams[1])
    assert_close(grams, torch.stack([kernel[member](rows).to_dense() for member in range(3)]))


def test_the_fit_ends_where_gpytorchs_objective_says(capsys, monkeypatch):
    """Its kept Grams are those of the kernel that it leaves, on a second fit too."""
    monkeypatch.setattr("gpsig.models.exact.training.NOISE_STEPS", 0)  # which come after the progress bar
    model = ExactPathGP(WALKS[:30], ENDS[:30])
    shaken(model.covar_module)
    model.fit(steps=6, calibrate=False)
    model.train()
    loss = -ExactMarginalLogLikelihood(model.likelihood, model)(model(*model.train_inputs), model.train_targets)
    assert f"loss={loss.item():.4f}" in capsys.readouterr().err


def test_it_learns_from_a_sample_in_any_order_and_predicts_from_all(monkeypatch):
    monkeypatch.setattr("gpsig.models.exact.training.MOST_PATHS", 30)
    model = ExactPathGP(WALKS, ENDS).fit(steps=10, verbose=False)
    backwards = ExactPathGP(WALKS[::-1].copy(), ENDS[::-1].copy()).fit(steps=10, verbose=False)
    assert_close(backwards.predict(-WALKS), model.predict(-WALKS))
    assert_close(model.predict(WALKS)[0], torch.tensor(ENDS), rtol=0, atol=0.05)


def test_a_long_record_is_read_at_its_full_resolution():
    """Averaging down to a few dozen points would leave nothing of the noise, whose size is the target."""
    sizes = rng.uniform(0.1, 1, 60)
    paths = rng.normal(size=(60, 1000)).cumsum(1) / 10 + sizes[:, None] * rng.normal(size=(60, 1000))
    model = ExactPathGP(paths[:40], sizes[:40]).fit(steps=20, verbose=False)
    assert r2_score(sizes[40:], model.predict(paths[40:])[0]) > 0.95


def test_the_signature_part_sees_order_and_at_most_length_points(solved):
    paths = rng.normal(size=(120, 40, 2)).cumsum(1)
    areas = np.trapezoid(paths[..., 0], paths[..., 1])
    model = ExactPathGP(paths[:80], areas[:80], length=16).fit(verbose=False)
    assert r2_score(areas[80:], model.predict(paths[80:])[0]) > 0.85
    assert max(max(tile.steps) for tile in solved) == 15


@pytest.mark.parametrize("glitch", [9.97e36, 1e300])
def test_a_glitch_makes_no_wild_prediction(glitch):
    model = ExactPathGP(WALKS[:40], ENDS[:40]).fit(steps=10, verbose=False)
    glitched = WALKS[40:50].copy()
    glitched[:, -1, 1] = glitch
    assert model.predict(glitched)[0].abs().max() < 3 * np.abs(ENDS).max()


def test_far_beyond_the_training_paths_the_intervals_widen():
    model = ExactPathGP(WALKS[:40], ENDS[:40]).fit(verbose=False)
    shifts = np.array([10, 20, 30])  # up to ten deviations of the last point
    mean, variance = model.predict(WALKS[:1] + shifts[:, None, None] * [1, 0])
    assert ((mean - torch.tensor(ENDS[0] + shifts)).abs() < 3 * variance.sqrt()).all()


def test_calibration_raises_the_variances_by_its_factor():
    noisy = ENDS[:20] + rng.normal(size=20)
    plain, calibrated = (ExactPathGP(WALKS[:20], noisy).fit(steps=10, calibrate=flag) for flag in (False, True))
    (mean, variance), found = (model.predict(WALKS[20:], observation_noise=True) for model in (plain, calibrated))
    assert plain.variance_factor == 1 < calibrated.variance_factor
    assert_close(found, (mean, calibrated.variance_factor * variance))


@pytest.mark.parametrize("design", [{"static_kernel": RBFKernel()}, {"transform": Lags(1)}, {"depth": 3}])
def test_who_designs_the_signature_kernel_gets_it_alone_unless_they_name_views(design):
    rows = gpsig.pack(RAGGED)
    alone, named, summed = (
        gpsig.default_kernel(RAGGED, **design, **options)(rows).to_dense()
        for options in ({}, LONE_SIGNATURE, {"views": ["path", "ending"]})
    )
    assert_close(alone, named)
    assert not torch.allclose(alone, summed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": "path"}, r"Pass views=\['path'\]"),
        ({"views": []}, "empty"),
        ({"views": ["paths"]}, "'last point'.*holds 'paths'"),
        ({"length": 1}, "length"),
        ({"views": ["ending"], "depth": 3}, "Add it to views"),
        ({"covar_module": RBFKernel(), "views": ["ending"]}, "would be ignored"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ExactPathGP(WALKS, ENDS, **options)


@pytest.mark.parametrize("options", [{"views": ["path"]}, {"views": ["ending", "roughness"]}, {"length": None}])
def test_any_choice_of_views_is_saved(options, tmp_path):
    own = {"covar_module": gpsig.default_kernel(RAGGED, **options)}
    for given in (options, own):
        model = ExactPathGP(RAGGED, np.arange(8.0), **given).fit(steps=2, verbose=False)
        model.save(tmp_path / "model.pt")
        assert_close(ExactPathGP.load(tmp_path / "model.pt").predict(WALKS[:3]), model.predict(WALKS[:3]))


def test_a_state_for_another_length_is_refused():
    state = ExactPathGP(WALKS, ENDS, length=8).state_dict()
    with pytest.raises(ValueError, match="points were 8, and here they are 24"):
        ExactPathGP(WALKS, ENDS).load_state_dict(state)


@pytest.mark.parametrize("strict", [True, False])
def test_a_thinned_signature_kernel_stays_thinned_under_its_own_state(strict):
    first, second = (ExactPathGP(WALKS, ENDS, views=["path"], length=4) for _ in range(2))
    second.load_state_dict(shaken(first).state_dict(), strict=strict)
    assert_close(second.predict(WALKS[:3] / 2), first.predict(WALKS[:3] / 2))


def test_a_stock_model_takes_its_own_state_back():
    first, second = (
        SingleTaskGP(gpsig.pack(WALKS[:20]), torch.tensor(ENDS[:20, None]), covar_module=gpsig.default_kernel(WALKS))
        for _ in range(2)
    )
    second.load_state_dict(shaken(first).state_dict())
    assert_close(*(model.posterior(gpsig.pack(WALKS[20:23])).mean for model in (first, second)))


def test_a_kept_gram_whose_check_fails_changes_no_result(monkeypatch):
    paths = torch.linspace(0, 30, 200).double()[:, None] * (1 + torch.rand(6, 1, 1))
    model = ExactPathGP(paths, paths[:, -1, 0], add_time=False, views=["path", "ending"], length=None).float()
    lift = model.covar_module.base_kernel.signature.static_kernel
    lift.outputscale, lift.base_kernel.lengthscale = 30.0, 0.2  # which float32 cannot solve
    careful = deepcopy(model)
    model.fit(steps=3, verbose=False)
    monkeypatch.setattr(
        "gpsig.runtime.postponing.StepRunner.__init__", lambda self, **_: setattr(self, "postpone", False)
    )
    assert_close(model.state_dict(), careful.fit(steps=3, verbose=False).state_dict(), rtol=0, atol=0)
