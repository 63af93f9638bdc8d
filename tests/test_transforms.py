import numpy as np
import pytest
import torch
from scipy.integrate import cumulative_trapezoid
from torch.nn import Linear, Sequential, Tanh

from gpsig import SignatureKernel, default_kernel, pack
from gpsig.data.paths import pad_paths
from gpsig.kernels.covariates import LastPointKernel
from gpsig.models import ExactPathGP, VariationalPathGP
from gpsig.transforms import Basepoint, Cumulative, Fade, Lags, LeadLag, Standardize, TimeGrid
from gpsig.transforms.features import ChannelScaler, StepClock

PATH = torch.tensor([[1.0], [2.0], [4.0]])
ANY_LENGTH = [
    Basepoint(),
    LeadLag(),
    Lags(2),
    Lags([7]),
    Cumulative(time_channel=0),
    Sequential(Cumulative(time_channel=-1), Lags([1, 3]), LeadLag(), Basepoint()),
    StepClock(),
    Fade(2),
    Fade([0.5, 3], time_channel=1),
]


def timed(*shape):
    """Paths of two channels, of which the second could be a time."""
    return torch.stack([torch.randn(shape), torch.rand(shape).cumsum(-1)], -1).double()


def test_values():
    assert Basepoint()(PATH).tolist() == [[0], [1], [2], [4]]
    assert LeadLag()(PATH).tolist() == [[1, 1], [2, 1], [2, 2], [4, 2], [4, 4]]
    assert Lags(2)(PATH).tolist() == [[1, 1, 1], [2, 1, 1], [4, 2, 1], [4, 4, 2], [4, 4, 4]]
    assert TimeGrid(3, duration=4)(PATH).tolist() == [[0, 1], [2, 2], [4, 4]]
    assert Cumulative(length=3, duration=4)(PATH).tolist() == [[1, 0], [2, 3], [4, 9]]


def test_cumulative_matches_scipy():
    paths = torch.rand(2, 3, 6, 3, dtype=torch.float64).cumsum(-2)
    expected = cumulative_trapezoid(paths[..., [0, 2]], paths[..., [1, 1]], axis=-2, initial=0)
    np.testing.assert_allclose(Cumulative(time_channel=1)(paths), np.concatenate([paths, expected], -1))


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("transform", ANY_LENGTH, ids=str)
def test_padding_stays_padding_and_paths_stay_apart(transform, length):
    paths = timed(2, 3, length)
    padded = transform(pad_paths(paths, 9))
    assert torch.equal(padded[1, 2], pad_paths(transform(paths[1, 2]), padded.shape[-2]))


@pytest.mark.parametrize("transform", [*ANY_LENGTH[:6], *ANY_LENGTH[7:], TimeGrid(4), Cumulative(length=4)], ids=str)
def test_arrays_and_lists_give_what_a_tensor_does(transform):
    paths = timed(3, 4)
    expected = transform(paths)
    for given in paths.numpy(), paths.tolist(), list(paths.numpy()), list(paths):
        assert torch.equal(transform(given), expected)
    assert torch.equal(transform(paths[0].tolist()), expected[0])
    with pytest.raises(ValueError, match="from 2 to 4 points"):
        transform([paths[0], paths[1, :2]])
    with pytest.raises(ValueError, match="For one channel, add an axis"):
        transform(np.arange(4.0))


def test_integers_get_a_clock_that_is_not_rounded():
    assert TimeGrid(3)(PATH.long()).tolist() == [[0, 1], [0.5, 2], [1, 4]]


@pytest.mark.parametrize("transform", [TimeGrid(3), Cumulative(length=3)])
def test_fixed_grids_refuse_other_lengths(transform):
    with pytest.raises(ValueError, match="exactly 3 points, got 4"):
        transform(pad_paths(PATH, 4))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Cumulative, "either time_channel="),
        (lambda: Lags(0), "lags must be an integer of at least 1, got 0"),
        (lambda: Lags([1.5]), "Each of lags must be an integer of at least 1, got 1.5"),
        (lambda: Lags([]), "lags is empty"),
        (lambda: TimeGrid(0), "length must be an integer of at least 1, got 0"),
        (lambda: TimeGrid(3, duration=0), "duration must be above 0, got 0"),
        (lambda: Cumulative(time_channel=0)(PATH), "another channel to integrate"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_step_clock_runs_through_a_pause_and_stops_at_padding():
    paths = torch.tensor([[1.0, 1, 2, 2, 2], [1, 2, 3, 4, 5], [3, 3, 3, 3, 3]])[..., None]
    timed = StepClock()(paths)
    assert torch.equal(timed[..., :1], paths)
    assert timed[..., 1].tolist() == [[0, 1, 2, 2, 2], [0, 1, 2, 3, 4], [0, 0, 0, 0, 0]]


def test_the_channel_scaler_ignores_padding():
    points = np.random.default_rng(0).normal(3, 2, size=(4, 6, 3))
    points[..., 2] = -5
    scaler = ChannelScaler.of(pad_paths(torch.tensor(points), 20))
    assert list(scaler.state_dict()) == ["centre", "scale"]
    np.testing.assert_allclose(scaler.centre, points.mean((0, 1)))
    np.testing.assert_allclose(scaler.scale, [*points.std((0, 1))[:2], 5])


def test_fade_shrinks_each_step_by_the_time_left():
    times = np.array([0, 1, 4, 4.5, 7])
    path = np.c_[times, np.random.default_rng(0).normal(size=5)]
    faded = Fade([2, 4], time_channel=0).double()(torch.tensor(path)).detach().numpy()
    weights = 0.5 ** ((7 - times[1:, None]) / [2, 4])
    np.testing.assert_allclose(np.diff(faded, axis=0), weights * np.diff(path, axis=0), rtol=1e-6)
    assert (faded[-1] == path[-1]).all()


@pytest.mark.parametrize("value", [0.1, [0.1, 7.0], torch.tensor([0.1, 7.0], dtype=torch.float64, requires_grad=True)])
def test_a_half_life_is_set_in_place(value):
    fade = Fade([2, 4]).double()
    parameter = fade.log_half_life
    fade.half_life = value
    assert fade.log_half_life is parameter and parameter.requires_grad
    assert fade.half_life.tolist() == pytest.approx([0.1, 0.1 if isinstance(value, float) else 7], rel=1e-14)


def test_negative_and_tied_times_fade_after_a_transform_that_adds_points():
    times = np.array([-100.0, -50, -50, -1, 0])
    paths = [np.c_[times, np.arange(5) ** power] for power in (1, 2)]
    model = ExactPathGP(paths, [1.0, 2.0], transform=Sequential(Lags(1), Fade(30, time_channel=0)))
    assert model.predict(paths)[0].round().tolist() == [1, 2]


def test_a_model_fades_from_the_true_end_of_a_path_that_stands_still():
    paths = [[0, 4, 4, 4], [0, 4], [0, 1, 2, 3, 5, 8]]
    model = ExactPathGP(paths, [1.0, 2.0, 3.0], transform=Fade(1))
    features = model.covar_module.base_kernel.transform
    faded = features(model.train_inputs[0][..., None]) * features[-1].scale + features[-1].centre
    np.testing.assert_allclose(faded[:2, :, 0].detach(), [[3, 4, 4, 4, 4, 4], [0, 4, 4, 4, 4, 4]], atol=1e-6)


@pytest.mark.parametrize(
    ("transform", "starts"),
    [
        (Sequential(Fade(1), Lags(1)), [[3, 3], [0, 0]]),
        (Sequential(Basepoint(), Sequential(Fade(1))), [[3], [0]]),
        (Sequential(LeadLag(), Fade(1)), [[4 - 4 / 2**5, 4 - 4 / 2**4], [2, 0]]),
    ],
)
def test_it_does_so_among_other_transforms_too(transform, starts):
    """A rise of 4 is halved for each step after it, and the path's start moves up by what is lost."""
    model = ExactPathGP([[0, 4, 4, 4], [0, 4], [0, 1, 2, 3, 5, 8]], [1.0, 2.0, 3.0], transform=transform)
    features = model.covar_module.base_kernel.transform
    faded = features(model.train_inputs[0][..., None]) * features[-1].scale + features[-1].centre
    np.testing.assert_allclose(faded[:2, 0, :-1].detach(), starts, atol=1e-6)


@pytest.mark.parametrize(("model_class", "effort"), [(ExactPathGP, {"steps": 20}), (VariationalPathGP, {"epochs": 20})])
def test_a_model_learns_to_forget_and_is_stored(model_class, effort, tmp_path):
    paths = [torch.randn(length, dtype=torch.float64) for length in torch.randint(6, 12, (40,)).tolist()]
    fade = Fade(6)
    model = model_class(paths, [float(path[-1] - path[-2]) for path in paths], transform=fade)
    model.fit(verbose=False, **effort).save(tmp_path / "model.pt")
    assert fade.half_life < 5
    torch.testing.assert_close(model_class.load(tmp_path / "model.pt").predict(paths[:3]), model.predict(paths[:3]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Fade(0), "half_life must be above 0"),
        (lambda: Fade([1, np.nan]), "half_life must be a finite number"),
        (lambda: Fade([1, 2])(PATH), "2 half-lives, but the paths have 1 channels"),
        (lambda: Fade(1, time_channel=1)(PATH), "needs time in channel 1"),
        (lambda: Fade([]), "half_life is empty"),
        (lambda: setattr(Fade(1), "half_life", -1), "half_life must be above 0"),
        (lambda: setattr(Fade(1), "half_life", [1, 2]), "2 half-lives for a Fade that has 1"),
        (lambda: Fade(1, time_channel=0)([[0.0], [3.0], [1.0]]), "takes channel 0 for time, but that falls by 2"),
        (lambda: ExactPathGP([[0, 3, 1], [0, 1]], [1, 2], transform=Fade(1, time_channel=0)), "falls by 2"),
        (
            lambda: VariationalPathGP(
                timed(2, 3), [1, 2], covar_module=SignatureKernel(None, channels=2, transform=Fade(1, time_channel=1))
            ),
            "learn_inducing=False",
        ),
    ],
)
def test_fades_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_windows_keep_their_term_in_the_last_point_under_fade():
    series = torch.randn(40, dtype=torch.float64).cumsum(0)
    model = ExactPathGP(series[:-1].unfold(0, 8, 1)[..., None], series[8:], transform=Fade(3))
    assert any(isinstance(part, LastPointKernel) for part in model.modules())


@pytest.mark.parametrize("transform", [Cumulative(length=24), Sequential(TimeGrid(24), Cumulative(time_channel=0))])
def test_a_default_kernel_on_running_totals_has_one_clock(transform):
    early_and_late = np.zeros((2, 24, 1))
    early_and_late[0, 3] = early_and_late[1, 18] = 1
    kernel = default_kernel(np.random.default_rng(0).uniform(size=(10, 24, 1)), transform=transform)
    gram = kernel(pack(early_and_late)).to_dense()
    assert gram[0, 1] < 0.9999 * gram[0, 0]
    assert kernel.base_kernel.transform(torch.tensor(early_and_late)).shape[-1] == 3


RAGGED = [np.random.default_rng(length).normal(size=(length, 2)).cumsum(0) for length in (3, 9, 4, 200, 5, 6)]


def network():
    torch.manual_seed(0)
    return Sequential(Standardize(), Linear(2, 4), Tanh())


@pytest.mark.parametrize("kind", [ExactPathGP, VariationalPathGP])
def test_a_standardised_network_does_not_depend_on_the_units_and_is_restored(kind, tmp_path):
    predictions = []
    for paths in (RAGGED, [100 * path + 1000 for path in RAGGED]):
        model = kind(paths, np.arange(6.0), transform=network())
        predictions.append(model.predict(paths))
    torch.testing.assert_close(*predictions)
    model.save(tmp_path / "model.pt")
    torch.testing.assert_close(kind.load(tmp_path / "model.pt", transform=network()).predict(paths), predictions[1])


def test_each_standardize_learns_once_from_what_reaches_it_and_a_file_holds_it(tmp_path):
    transform = Sequential(Standardize(), Cumulative(length=3), Standardize())
    paths = np.random.default_rng(0).normal(50, 9, size=(8, 3, 1))
    model = ExactPathGP(paths, np.arange(8.0), transform=transform)
    default_kernel(paths + 7, transform=transform)
    for learned in (transform[:1], transform):
        points = learned(paths).flatten(0, 1)
        np.testing.assert_allclose(points.mean(0), 0, atol=1e-12)
        np.testing.assert_allclose(points.std(0, correction=0), 1)
    model.save(tmp_path / "model.pt")
    torch.testing.assert_close(ExactPathGP.load(tmp_path / "model.pt").predict(paths), model.predict(paths))


def test_standardize_needs_to_have_learned_or_to_be_given_a_state():
    learned, new = Standardize(), Standardize()
    default_kernel(RAGGED, transform=learned)
    with pytest.raises(ValueError, match=r"not learned.*default_kernel"):
        new(RAGGED[0])
    new.load_state_dict(learned.state_dict())
    assert new(RAGGED[0]).equal(learned(RAGGED[0]))
    with pytest.raises(ValueError, match="2 channels, but these have 1"):
        new(PATH)
