import re
import runpy

import pytest
import torch

from tests.support.folders import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("name", "options"), [("japanese_vowels", ["--steps=5"]), ("variational", ["--paths=3000"])])
def test_example_classifies_and_draws(name, options, device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, f"--output={tmp_path}", f"--device={device}", *options])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert float(re.search(r"accuracy: (\S+)", capsys.readouterr().out)[1]) > 0.95
    assert (tmp_path / f"{name}.png").exists()


@pytest.mark.cuda
@pytest.mark.ptx
@pytest.mark.quick
def test_the_demos_gp_trains_through_the_triton_kernels_as_on_the_cpu(tmp_path, monkeypatch):
    results = []
    for device in ("cuda", "cpu"):
        monkeypatch.setattr(
            "sys.argv", ["demo", f"--output={tmp_path}", f"--device={device}", "--steps=4", "--every=10"]
        )
        demo = runpy.run_path(str(EXAMPLES / "japanese_vowels.py"), run_name="__main__")
        assert demo["model"].train_targets.device.type == device
        results.append([*demo["model"].parameters(), *demo["model"].predict(demo["test_paths"])])
    torch.testing.assert_close(*results, rtol=0, atol=1e-9, check_device=False)


def test_a_running_batch_is_predicted_better_as_it_goes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["running_batch", f"--output={tmp_path}", "--batches=16"])
    runpy.run_path(str(EXAMPLES / "running_batch.py"), run_name="__main__")
    _, _, halfway, _, whole = map(float, re.findall(r"RMSE ([\d.]+)", capsys.readouterr().out))
    assert whole < halfway < 0.5  # the titres' spread is 0.6
    assert (tmp_path / "running_batch.png").exists()


def test_co2_from_windows_beats_the_seasonal_naive_forecast(tmp_path, capsys):
    runpy.run_path(str(EXAMPLES / "co2_windows.py"))["main"](tmp_path, steps=4)
    ours, _, with_drift, _ = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:5])
    assert ours < with_drift
    assert (tmp_path / "co2_windows.png").exists()


def test_the_calibration_benchmark_measures_a_case(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = runpy.run_path(str(ROOT / "benchmarks/calibration.py"))
    row = benchmark["measure"](benchmark["ExactPathGP"], "40 horizons, from 14 paths", seeds=4)
    assert row["coverage"] > 0.85
