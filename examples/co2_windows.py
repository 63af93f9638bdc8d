"""Forecast twelve months of Mauna Loa's CO2 from the two years before, beside ridge regression and the seasonal naive.

Every window of the training years is one path, and the months after it are its twelve targets. The model finds that
the windows overlap, and tunes itself with their neighbours held out. CO2 leaves the range of its past, so each window
and its targets are measured from the window's last value, for the GP and for ridge regression alike.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.stats import norm
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import TimeSeriesSplit

from gpsig.datasets import load_mauna_loa
from gpsig.models import ExactPathGP

FIRST_YEAR = 1965  # every month since has a measurement
FIRST_HELD_OUT_YEAR = 1992
YEAR = 12  # months
WINDOW = 2 * YEAR
DEVIATIONS = norm.ppf(0.95)  # on each side of a 90 % interval
YEARS_SHOWN = 5


def monthly_means() -> np.ndarray:
    years, co2 = load_mauna_loa()
    kept = years >= FIRST_YEAR
    months = (YEAR * (years[kept] - FIRST_YEAR)).astype(int)
    return np.bincount(months, co2[kept]) / np.bincount(months)


def windows(series: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each window and the year after it, both less the window's last value; and that value."""
    spans = sliding_window_view(series, WINDOW + YEAR)
    last = spans[:, [WINDOW - 1]]
    return spans[:, :WINDOW] - last, spans[:, WINDOW:] - last, last


def main(output: Path, steps: int = 40) -> None:
    co2 = monthly_means()
    seen = YEAR * (FIRST_HELD_OUT_YEAR - FIRST_YEAR)
    past, future, _ = windows(co2[:seen])
    new_past, truth, level = windows(co2[seen - WINDOW :])

    model = ExactPathGP(past, future).fit(steps=steps, verbose=False)
    mean, variance = (part.cpu().numpy() for part in model.predict(new_past, observation_noise=True))
    margin = DEVIATIONS * np.sqrt(variance)
    ridge = RidgeCV(np.logspace(-2, 3, 11), cv=TimeSeriesSplit(gap=YEAR), scoring="neg_mean_squared_error")
    last_year = new_past[:, YEAR:]
    forecasts = {
        "gpsig": mean,
        "ridge regression": ridge.fit(past, future).predict(new_past),
        "seasonal naive with drift": last_year + (co2[YEAR:seen] - co2[: seen - YEAR]).mean(),
        "seasonal naive": last_year,
    }
    print(f"{len(past)} training windows, {len(truth)} forecasts. RMSE in ppm:")
    for name, forecast in forecasts.items():
        print(f"{name:26}{np.sqrt(np.mean((forecast - truth) ** 2)):6.2f}")
    print(f"Inside gpsig's 90 % intervals: {np.mean(np.abs(mean - truth) < margin):.0%}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4), width_ratios=[2, 1], layout="constrained")
    horizons = np.arange(1, YEAR + 1)
    for first in range(len(truth) - 1 - (YEARS_SHOWN - 1) * YEAR, len(truth), YEAR):
        dates = FIRST_HELD_OUT_YEAR + (first + horizons - 0.5) / YEAR
        centre = level[first] + mean[first]
        band = left.fill_between(dates, centre - margin[first], centre + margin[first], color="C0", alpha=0.25, lw=0)
        for colour, forecast in enumerate(forecasts.values()):
            left.plot(dates, level[first] + forecast[first], f"C{colour}", linewidth=1)
        (measured,) = left.plot(dates, level[first] + truth[first], "k.", markersize=4)
    left.legend([measured, band], ["measured", "gpsig's 90 % interval"], frameon=False)
    left.set(title="Each year, forecast from the two before", xlabel="year", ylabel="CO₂ (ppm)")
    for name, forecast in forecasts.items():
        right.plot(horizons, np.sqrt(np.mean((forecast - truth) ** 2, axis=0)), label=name)
    right.set(title="All held-out windows", xlabel="months ahead", ylabel="RMSE (ppm)", ylim=(0, None))
    right.legend(frameon=False, loc="center left", bbox_to_anchor=(0, 0.65))
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "co2_windows.png", dpi=80)
    plt.close(figure)
    print(f"Wrote {output / 'co2_windows.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for the picture")
    main(parser.parse_args().output)
