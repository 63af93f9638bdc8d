"""What `Fade` gains on a one-step forecast: python benchmarks/fading.py SUNSPOTS.csv

The file has a header, and then a year and its sunspot number in each row, from 1700 on. statsmodels ships one, from
NOAA's public data. Each model is one signature kernel on windows of the series. It trains on the years up to 1920, and
forecasts each later year from the window before it.
"""

import argparse

import numpy as np
from recording import record
from sklearn.linear_model import LinearRegression
from sklearn.metrics import root_mean_squared_error

from gpsig.models import ExactPathGP
from gpsig.transforms import Fade

LAST_TRAINING_YEAR = 1920
WINDOWS = (12, 30, 60)  # years
FIRST_HALF_LIFE = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    years, series = np.loadtxt(parser.parse_args().file, delimiter=",", skiprows=1, unpack=True)
    rows = []
    for window in WINDOWS:
        paths = np.lib.stride_tricks.sliding_window_view(series[:-1], window)
        following = series[window:]
        past = years[window:] <= LAST_TRAINING_YEAR
        fade = Fade(FIRST_HALF_LIFE)
        forecasts = {"autoregression": LinearRegression().fit(paths[past], following[past]).predict(paths[~past])}
        for name, transform in {"without Fade": None, "with Fade": fade}.items():
            model = ExactPathGP(paths[past], following[past], transform=transform, views=["path"], length=None)
            model.fit(verbose=False)
            forecasts[name] = model.predict(paths[~past])[0]
        errors = {f"RMSE, {name}": root_mean_squared_error(following[~past], each) for name, each in forecasts.items()}
        rows.append({"window": window, **errors, "half-life": fade.half_life.item()})
        print(rows[-1], flush=True)
    record("fading", rows, "python benchmarks/fading.py SUNSPOTS.csv")


if __name__ == "__main__":
    main()
