"""The checkpoint's format in each of its versions, and its refusal under other settings."""

import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, StudentTLikelihood
from gpytorch.means import ZeroMean
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpsig import MaternKernel, SignatureKernel
from gpsig.models import VariationalPathGP
from gpsig.storage import files
from gpsig.storage.migrations import current_version
from gpsig.transforms import Lags
from tests.models.variational.worker import LABELS, PATHS, ROWS, SETTINGS, TARGETS, classifier, interrupted_after
from tests.support.folders import STORED
from tests.support.path_data import LONE_SIGNATURE

pytestmark = pytest.mark.usefixtures("short_start")

VERSIONS = range(1, current_version("checkpoint") + 1)
Y = TARGETS[:, 0]


def sample(version):
    """The run of `classifier().fit(**SETTINGS)`, stopped after 6 of its 12 steps."""
    return STORED / f"checkpoint_v{version}.pt"


def copy_of_sample(version, folder):
    return Path(shutil.copy(sample(version), folder))


def open_without_training(model, file, steps=6, **settings):
    with pytest.raises(KeyboardInterrupt), interrupted_after(steps):
        model.fit(checkpoint=file, **SETTINGS | settings)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_checkpoint_opens_whole_and_runs_to_its_end(version, tmp_path):
    stored = torch.load(sample(version))
    assert stored["version"] == version
    content = stored["content"]
    moments = content["adam"]
    if version == 1:
        moments = dict(zip(content["outline"]["learned"], moments["state"].values(), strict=True))

    model = classifier()
    file = copy_of_sample(version, tmp_path)
    open_without_training(model, file)
    state = model.state_dict()
    assert_close({name: state[name] for name in content["model"]}, content["model"], rtol=0, atol=0)
    # A run saves before its first step, which shows what the optimiser was given.
    rewritten = torch.load(file)
    assert rewritten["version"] == VERSIONS[-1]
    assert_close(rewritten["content"]["adam"], moments, rtol=0, atol=0)
    halfway = {"epoch": 1, "steps_in_epoch": 2, "steps": 6, "paths": 62, "shuffle_state": None}
    assert rewritten["content"]["progress"] == halfway

    classifier().fit(checkpoint=file, **SETTINGS)
    assert files.load(file, kind="checkpoint")["progress"]["paths"] == 3 * 41


def test_a_run_from_before_views_keeps_its_kernel_under_either_program(tmp_path):
    file = copy_of_sample(3, tmp_path)
    open_without_training(classifier(), file, steps=8)
    named = small(targets=LABELS, likelihood="multiclass", **LONE_SIGNATURE)
    at_once = classifier().fit(checkpoint=shutil.copy(sample(3), tmp_path / "other.pt"), **SETTINGS)
    assert_close(named.fit(checkpoint=file, **SETTINGS).predict_proba(PATHS), at_once.predict_proba(PATHS))


def test_a_new_file_has_the_keys_of_the_latest_sample(tmp_path):
    open_without_training(classifier(), tmp_path / "run.pt")
    new, stored = (torch.load(file)["content"] for file in (tmp_path / "run.pt", sample(VERSIONS[-1])))
    assert {part: set(new[part]) for part in new} == {part: set(stored[part]) for part in stored}


def test_a_resumed_run_reads_its_file_once(tmp_path):
    with mock.patch.object(files, "load", wraps=files.load) as load:
        open_without_training(classifier(), copy_of_sample(VERSIONS[-1], tmp_path))
    assert load.call_count == 1


def small(paths=PATHS, targets=Y, **options):
    return VariationalPathGP(paths, targets, **{"inducing": 6} | options)


def assert_refused_and_kept(model, file, complaint, **settings):
    before = file.read_bytes()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=f"is from a run in which {complaint}"):
        model.fit(checkpoint=file, **SETTINGS | settings)
    assert file.read_bytes() == before
    assert_close(dict(model.state_dict()), state, rtol=0, atol=0)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("options", "settings", "complaint"),
    [
        ({}, {"seed": 1}, "seed was 0, and here it is 1"),
        ({}, {"batch_size": 5}, "batch_size was 12, and here it is 5"),
        ({}, {"num_paths": 99}, "num_paths was 41, and here it is 99"),
        ({}, {"epochs": 1}, "epochs was at least ., and here it is 1"),
        ({}, {"batches": [(ROWS, LABELS)]}, "batches was not given, and here it is given"),
        ({"paths": [2 * path for path in PATHS]}, {}, "the .* of the paths"),
        ({"targets": LABELS.flip(0)}, {}, "the checksum of the targets"),
        ({"targets": LABELS + 1}, {}, "classes was"),
        ({"inducing": 7}, {}, "inducing was 6, and here it is 7"),
        ({"learn_inducing": False}, {}, "(learn_inducing was True|.*inducing_points was learned), and here it is [Ff]"),
    ],
)
def test_every_version_is_refused_under_other_settings(version, options, settings, complaint, tmp_path):
    model = small(**{"targets": LABELS, "likelihood": "multiclass"} | options)
    assert_refused_and_kept(model, copy_of_sample(version, tmp_path), complaint, **settings)


def own_kernel(order=2):
    return ScaleKernel(SignatureKernel(RBFKernel(), channels=2, order=order))


def fixed_noise(variance):
    return FixedNoiseGaussianLikelihood(torch.full((41,), variance))


def gaussian_bump(x, y, width):
    return (-(x[..., :, None, :] - y[..., None, :, :]).square().sum(-1) / width).exp()


@pytest.mark.parametrize(
    ("first", "second", "complaint"),
    [
        ({}, {"paths": PATHS[:40], "targets": Y[:40]}, "the number of paths was 41, and here it is 40"),
        ({}, {"paths": PATHS[::-1]}, "the checksum of the paths"),
        ({}, {"paths": [-path for path in PATHS]}, "the checksum of the paths"),
        ({}, {"likelihood": StudentTLikelihood()}, r"likelihood was gaussian, and here it is StudentTLikelihood\(\)"),
        ({"likelihood": fixed_noise(0.1)}, {"likelihood": fixed_noise(0.2)}, "the checksum of the likelihood's fixed"),
        ({}, {"standardize": False}, "standardize was True, and here it is False"),
        ({}, {"order": 3}, "order was 2, and here it is 3"),
        ({}, {"add_time": False}, "add_time was None, and here it is False"),
        ({}, {"views": ["ending"]}, r"views was .*profile.*, and here it is \['ending'"),
        ({}, {"length": 4}, "length was 24, and here it is 4"),
        ({}, {"learn_inducing": True}, "learn_inducing was False, and here it is True"),
        ({}, {"inducing_length": 3}, "inducing_length was None, and here it is 3"),
        ({}, {"mean_module": ZeroMean()}, r"mean_module was None, and here it is ZeroMean\(\)"),
        ({"inducing": PATHS[:6]}, {"inducing": PATHS[1:7]}, "the checksum of the paths given as inducing"),
        ({"transform": Lags(1)}, {"transform": Lags(2)}, r"transform was Lags.*, and here it is Lags.*2"),
        ({"static_kernel": MaternKernel(1.2)}, {"static_kernel": MaternKernel(1.7)}, r"static_kernel .*1\.2.*1\.7"),
        (
            {"static_kernel": partial(gaussian_bump, width=2)},
            {"static_kernel": partial(gaussian_bump, width=3)},
            "static_kernel .*width=2.*width=3",
        ),
        ({"covar_module": own_kernel(2)}, {"covar_module": own_kernel(3)}, "covar_module was .*order=3"),
        (
            {"covar_module": own_kernel()},
            {"covar_module": own_kernel().requires_grad_(False)},
            "the parameter covar_module.raw_outputscale was learned, and here it is frozen",
        ),
    ],
)
def test_the_model_option_that_differs_is_named(first, second, complaint, tmp_path):
    file = tmp_path / "run.pt"
    with mock.patch("gpsig.models.variational.training.start"):  # the file is written before it
        open_without_training(small(**first), file, steps=0)
    assert_refused_and_kept(small(**second), file, complaint)


@pytest.mark.parametrize(("name", "value"), [("lr", 0.01), ("natural_lr", 0.5), ("epochs", 2)])
def test_the_training_option_that_differs_is_named(name, value, tmp_path):
    file = copy_of_sample(2, tmp_path)
    assert_refused_and_kept(classifier(), file, f"{name} was .*, and here it is {value}", **{name: value})


def test_a_loader_with_another_batch_size_is_refused(tmp_path):
    data = TensorDataset(ROWS, Y)
    file = tmp_path / "run.pt"
    open_without_training(small(**LONE_SIGNATURE), file, steps=0, batches=DataLoader(data, 12))
    assert_refused_and_kept(
        small(**LONE_SIGNATURE), file, "batch_size was 12, and here it is 20", batches=DataLoader(data, 20)
    )


def test_more_epochs_and_other_containers_are_taken(tmp_path):
    file = copy_of_sample(2, tmp_path)
    model = small([pd.DataFrame(path) for path in PATHS], LABELS.tolist(), likelihood="multiclass")
    model.fit(checkpoint=file, **SETTINGS | {"epochs": 4, "checkpoint_every": 50})
    assert files.load(file, kind="checkpoint")["progress"]["epoch"] == 4


@pytest.mark.parametrize("learn_nu", [False, True])
def test_what_a_run_has_learned_is_not_taken_for_another_setting(learn_nu, tmp_path):
    model = small(static_kernel=MaternKernel(1.7, learn_nu=learn_nu))
    model.fit(checkpoint=tmp_path / "run.pt", **SETTINGS | {"epochs": 1})
    model.fit(checkpoint=tmp_path / "run.pt", **SETTINGS | {"epochs": 2})
    assert files.load(tmp_path / "run.pt", kind="checkpoint")["progress"]["epoch"] == 2


def test_version_1_of_a_float32_model_opens_though_its_sum_was_rounded(tmp_path):
    stored = torch.load(sample(1))
    content = stored["content"]
    content["model"] = {name: value.float() for name, value in content["model"].items()}
    content["data"][3] = ROWS.float().norm(1)
    torch.save(stored, tmp_path / "run.pt")
    model = classifier().float()
    open_without_training(model, tmp_path / "run.pt")
    state = model.state_dict()
    assert_close({name: state[name] for name in content["model"]}, content["model"], rtol=0, atol=0)


def test_a_damaged_file_is_refused_and_kept(tmp_path):
    file = tmp_path / "run.pt"
    damaged = sample(2).read_bytes()[:-100]
    file.write_bytes(damaged)
    with pytest.raises(ValueError, match="is damaged"):
        classifier().fit(checkpoint=file, **SETTINGS)
    assert file.read_bytes() == damaged


def test_a_failed_save_keeps_the_file_and_hands_back_the_model(tmp_path, monkeypatch):
    replace = Path.replace
    saves = []

    def replace_twice(draft, target):
        saves.append(target)
        if len(saves) > 2:
            raise OSError("No space left on device")
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", replace_twice)
    with pytest.raises(OSError, match="model after 4 steps") as caught:
        classifier().fit(checkpoint=tmp_path / "run.pt", **SETTINGS)
    assert files.load(tmp_path / "run.pt", kind="checkpoint")["progress"]["steps"] == 2
    expected = classifier()
    open_without_training(expected, None, steps=4)
    assert_close(caught.value.model.predict_proba(PATHS), expected.predict_proba(PATHS))
