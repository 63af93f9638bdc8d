"""Each form in which users hold data gives, at every entry point, the result of clean arrays."""

import datetime as dt
from decimal import Decimal
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xarray as xr
from gpytorch.kernels import RBFKernel
from numpy.testing import assert_allclose

import gpsig
from gpsig import processes
from gpsig.bo import Optimizer, PathSpace
from gpsig.models import ExactPathGP, VariationalPathGP
from tests.support.estimator_data import classifier, regressor

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("hasty")]

COUNT, LENGTH = 9, 5
RNG = np.random.default_rng(0)
# Whole numbers, which every dtype holds exactly.
PATHS, LATER = RNG.integers(0, 7, (2, COUNT, LENGTH, 2)).astype(float)
TARGETS = PATHS[:, -1, 0] + PATHS[:, 0, 1]
IDS, NAMES, STEPS = [f"p{i}" for i in range(COUNT)], ["u", "v"], [f"t{i}" for i in range(7, 7 + LENGTH)]
DAYS = np.array([0, 1, 3, 4, 7])
LIFT = RBFKernel(ard_num_dims=2).double().initialize(lengthscale=torch.tensor([3.0, 9.0])).requires_grad_(False)


# Entry points. Each takes training paths, their targets and later paths, and returns numbers that depend on all three.


def by_pack(paths, targets, later, **times):
    return gpsig.pack(paths, **times)


def by_exact_model(paths, targets, later, **times):
    return torch.cat(ExactPathGP(paths, targets, **times).predict(later, **times))


def by_conditioning(paths, targets, later):
    return ExactPathGP(paths, targets).condition_on_observations(later, targets).predict(paths)[0]


def by_variational_model(paths, targets, later, **times):
    model = VariationalPathGP(paths, targets, inducing=4, **times)
    return torch.cat(model.fit_posterior([(later, targets, *times.values())], verbose=False).predict(paths, **times))


def by_variational_classes(paths, targets, later, **times):
    model = VariationalPathGP(paths, targets, likelihood="multiclass", inducing=4, **times)
    return model.fit(epochs=1, lr=0, verbose=False).predict_proba(later, **times)


def by_classifier(paths, targets, later, **times):
    model = classifier(views=["outline"]).fit(paths, targets, **times)
    return np.append(model.predict_proba(later, **times), model.score(paths, targets, **times))


def by_regressor(paths, targets, later, **times):
    model = regressor(views=["outline"]).fit(paths, targets, **times)
    return np.append(model.predict(later, return_std=True, **times), model.score(later, targets, **times))


def by_features(paths, targets, later, **times):
    return gpsig.SignatureFeatures(4, random_state=0).fit(paths, **times).transform(later, **times)


def by_mmd(paths, targets, later, **times):
    return gpsig.mmd_test(paths, later, permutations=19, **times)


def by_optimizer(paths, targets, later, channels=2):
    optimizer = Optimizer(PathSpace([(0, 6)] * channels, LENGTH))
    optimizer.tell(paths, targets)
    optimizer.tell(later, targets)
    return np.append(optimizer.paths, optimizer.values)


def by_functions(paths, targets, later):
    functions = [gpsig.signature_gram, gpsig.signature_kernel, gpsig.signature_levels, gpsig.signature_grid]
    functions += [gpsig.signature_mmd, gpsig.signature_score]
    return np.concatenate([torch.as_tensor(function(paths, later, LIFT)).ravel() for function in functions])


TAKE_TIMES = [
    by_pack,
    by_exact_model,
    by_variational_model,
    by_variational_classes,
    by_classifier,
    by_regressor,
    by_features,
    by_mmd,
]
FILL_GAPS = [*TAKE_TIMES, by_conditioning]
SEE_GAPS = [by_exact_model, by_variational_model, by_variational_classes, by_classifier, by_regressor, by_conditioning]
TAKE_TABLES = [*FILL_GAPS, by_optimizer]


def each(forms, entry_points):
    return [
        pytest.param(form, entry, id=f"{name} {entry.__name__}")
        for name, form in forms.items()
        for entry in entry_points
    ]


@cache
def clean(entry_point):
    return entry_point(PATHS, TARGETS, LATER)


# Paths. A form takes clean paths and the order in which to lay out any named channels.


def frames(paths, names):
    return [pd.DataFrame(path, columns=NAMES)[names] for path in paths]


def long_table(paths, names):
    return pd.concat(frames(paths, names), keys=IDS, names=["id", "step"])


def data_array(paths, names):
    return xr.DataArray(paths, {"id": IDS, "channel": NAMES}, ["id", "step", "channel"]).sel(channel=names)


decimals = np.vectorize(Decimal, otypes=[object])
PLAIN_FORMS = {
    "lists": lambda paths, _: paths.tolist(),
    "integers": lambda paths, _: paths.astype(np.uint8),
    "tensor": lambda paths, _: torch.tensor(paths),
    "list of tensors": lambda paths, _: list(torch.tensor(paths).long()),
    "strided view": lambda paths, _: np.asfortranarray(paths[:, ::-1])[:, ::-1],
    "masked array": lambda paths, _: np.ma.masked_equal(paths, 99),
    "decimals": lambda paths, _: decimals(paths),
    "series of arrays": lambda paths, _: pd.Series(list(paths), IDS),
    "pandas": frames,
    "nullable pandas": lambda *given: [frame.astype("Int64") for frame in frames(*given)],
    "pandas of decimals": lambda *given: [frame.map(Decimal) for frame in frames(*given)],
    "polars": lambda *given: [pl.from_pandas(frame) for frame in frames(*given)],
    "polars of decimals": lambda *given: [pl.from_pandas(f).cast(pl.Decimal(9, 2)) for f in frames(*given)],
    "arrow": lambda *given: [pa.table(frame) for frame in frames(*given)],
    "xarray": data_array,
    "list of xarrays": lambda *given: list(data_array(*given)),
}
TABLE_FORMS = {
    "float32": lambda paths, _: paths.astype(np.float32),
    "long table": long_table,
    "interleaved long table": lambda *given: long_table(*given).sort_index(level="step"),
    "pieces of a long table": lambda *given: [path for _, path in long_table(*given).groupby("id")],
    "xarray dataset": lambda *given: data_array(*given).to_dataset("channel"),
}


@pytest.mark.parametrize(
    ("form", "entry_point"), each(PLAIN_FORMS, [*TAKE_TABLES, by_functions]) + each(TABLE_FORMS, TAKE_TABLES)
)
def test_paths(form, entry_point):
    found = entry_point(form(PATHS, NAMES), TARGETS, form(LATER, NAMES[::-1]))
    assert_allclose(found, clean(entry_point), rtol=1e-9)


WIDE_FORMS = {
    "pandas": lambda paths, steps: pd.DataFrame(paths, IDS, STEPS)[steps],
    "polars": lambda paths, steps: pl.DataFrame(paths, schema=STEPS).select(steps),
    "lazy polars": lambda paths, steps: pl.LazyFrame(paths, schema=STEPS).select(steps),
    "xarray": lambda paths, steps: xr.DataArray(paths, {"id": IDS, "step": STEPS}).sel(step=steps),
    "long series": lambda paths, _: pd.DataFrame(paths, IDS).stack(),
    "polars lists": lambda paths, _: pl.Series(paths.tolist()),
}


@pytest.mark.parametrize(("form", "entry_point"), each(WIDE_FORMS, TAKE_TABLES))
def test_one_channel(form, entry_point):
    options = {"channels": 1} if entry_point is by_optimizer else {}
    found = entry_point(form(PATHS[..., 0], STEPS), TARGETS, form(LATER[..., 0], sorted(STEPS)), **options)
    assert_allclose(found, entry_point(PATHS[..., :1], TARGETS, LATER[..., :1], **options), rtol=1e-9)


# Gaps and padding. A form takes paths with NaN in both.


def with_gaps(paths):
    """Paths with a gap and of two lengths, and the same as a list with the gap filled by hand."""
    gappy, filled = paths.copy(), paths.copy()
    gappy[:, 1, 0], filled[:, 1, 0] = np.nan, (paths[:, 0, 0] + paths[:, 2, 0]) / 2
    gappy[::2, -1] = np.nan
    return gappy, [path[: LENGTH - 1 + i % 2] for i, path in enumerate(filled)]


GAP_FORMS = {
    "NaN": lambda paths: paths,
    "None": lambda paths: np.where(np.isnan(paths), None, paths).tolist(),
    "masked": lambda paths: np.ma.masked_equal(np.nan_to_num(paths, nan=9999).astype(int), 9999),
    "list of masked": lambda paths: list(np.ma.masked_equal(np.nan_to_num(paths, nan=9999), 9999)),
    "pandas NA": lambda paths: [frame.astype("Int64") for frame in frames(paths, NAMES)],
    "NA among objects": lambda paths: [frame.astype("Int64").to_numpy(object) for frame in frames(paths, NAMES)],
    "polars nulls": lambda paths: [pl.from_pandas(frame).cast(pl.Int64) for frame in frames(paths, NAMES)],
    "long table": lambda paths: long_table(paths, NAMES).dropna(how="all"),
    "xarray": lambda paths: data_array(paths, NAMES),
}


@pytest.mark.parametrize(("form", "entry_point"), each(GAP_FORMS, FILL_GAPS))
def test_gaps(form, entry_point):
    (gappy, filled), (later_gappy, later_filled) = with_gaps(PATHS), with_gaps(LATER)
    found = entry_point(form(gappy), TARGETS, form(later_gappy))
    assert_allclose(found, entry_point(gappy, TARGETS, later_gappy), rtol=1e-9)
    if entry_point not in SEE_GAPS:
        assert_allclose(found, entry_point(filled, TARGETS, later_filled), rtol=1e-9)


@pytest.mark.parametrize(("form", "entry_point"), each(GAP_FORMS, [by_optimizer, by_functions]))
def test_gaps_are_refused_where_they_are_not_filled(form, entry_point):
    gappy = PATHS.copy()
    gappy[3, 1, 0] = np.nan
    with pytest.raises(ValueError, match=r"NaN|missing|gpsig\.pack"):
        entry_point(form(gappy), TARGETS, LATER)


# Times. A form takes clean paths, and returns them with what to pass as `times`.

START = dt.datetime(2024, 3, 29, tzinfo=dt.UTC)  # summer time begins two days later
ZONED = [(START + dt.timedelta(days=int(day))).astimezone(ZoneInfo("Europe/Berlin")) for day in DAYS]
PERIODS = pd.PeriodIndex([pd.Period("2024-03-29", "D") + day for day in DAYS])


def timed_frames(paths, times):
    return [frame.assign(when=times) for frame in frames(paths, NAMES)]


def timed_table(paths, times):
    return pd.concat([frame.set_index("when") for frame in timed_frames(paths, times)], keys=IDS, names=["id", "when"])


TIME_FORMS = {
    "durations": lambda paths: (paths, pd.to_timedelta(DAYS, unit="D")),
    "dates for each path": lambda paths: (paths, np.datetime64("2024-01-01") + np.arange(COUNT)[:, None] + DAYS),
    "time zone": lambda paths: (paths, ZONED),
    "periods in a column": lambda paths: (timed_frames(paths, PERIODS), "when"),
    "polars column": lambda paths: ([pl.from_pandas(frame) for frame in timed_frames(paths, ZONED)], "when"),
    "index level": lambda paths: (timed_table(paths, ZONED), "when"),
    "time before id": lambda paths: (timed_table(paths, PERIODS).swaplevel().sort_index(), "when"),
    "coordinate": lambda paths: (data_array(paths, NAMES).assign_coords(step=PERIODS.to_timestamp()), "step"),
}


@pytest.mark.parametrize(("form", "entry_point"), each(TIME_FORMS, TAKE_TIMES))
def test_times(form, entry_point):
    (paths, times), (later, _) = form(PATHS), form(LATER)
    expected = entry_point(PATHS, TARGETS, LATER, times=86_400.0 * DAYS)
    assert_allclose(entry_point(paths, TARGETS, later, times=times), expected, rtol=1e-9)


# Targets and series. A form takes a clean vector.

VECTOR_FORMS = {
    "list": lambda values: values.tolist(),
    "integers": lambda values: values.astype(int),
    "tensor": torch.tensor,
    "masked array": lambda values: np.ma.masked_equal(values, 99),
    "decimals": lambda values: list(decimals(values)),
    "leftover row numbers": lambda values: pd.Series(values, np.arange(len(values))[::-1], dtype="Int64"),
    "categories": lambda values: pd.Series(values, dtype="category"),
    "polars": pl.Series,
    "arrow": pa.array,
    "xarray": xr.DataArray,
}
TAKE_TARGETS = [entry for entry in TAKE_TABLES if entry not in (by_pack, by_features, by_mmd)]


@pytest.mark.parametrize(("form", "entry_point"), each(VECTOR_FORMS, TAKE_TARGETS))
def test_targets(form, entry_point):
    assert_allclose(entry_point(PATHS, form(TARGETS), LATER), clean(entry_point), rtol=1e-9)


@pytest.mark.parametrize("entry_point", TAKE_TARGETS)
def test_targets_in_another_order_follow_their_ids(entry_point):
    found = entry_point(long_table(PATHS, NAMES), pd.Series(TARGETS, IDS)[::-1], long_table(LATER, NAMES))
    assert_allclose(found, clean(entry_point), rtol=1e-9)


def by_processes(series):
    draws = processes.sample(gpsig.MaternKernel(), series, seed=0)
    results = processes.autocorrelation(series), processes.matern_covariance_matrix(series), draws
    return np.concatenate([processes.estimate_hurst(series, kind="noise"), *(np.ravel(each) for each in results)])


@pytest.mark.parametrize("form", VECTOR_FORMS.values(), ids=VECTOR_FORMS)
def test_series(form):
    assert_allclose(by_processes(form(PATHS.ravel())), by_processes(PATHS.ravel()), rtol=1e-9)
