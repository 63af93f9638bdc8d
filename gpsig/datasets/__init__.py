"""Two small real data sets that ship with gpsig. `CREDITS.md` in this package says whose they are."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

__all__ = ["LabelledPaths", "TimeSeries", "load_japanese_vowels", "load_mauna_loa"]

_FOLDER = Path(__file__).parent
_MILLION = 1e6  # the vowels are stored as whole millionths
_EPOCH_YEAR = 1970  # from which NumPy counts years


class LabelledPaths(NamedTuple):
    """A classification problem with a fixed split.

    Attributes:
        train_paths: A `(length, channels)` array for each training path. The lengths may differ.
        train_labels: `(n,)`, the class of each.
        test_paths: The held-out paths, in the same form.
        test_labels: `(m,)`, the class of each.

    Examples:
        >>> from gpsig.datasets import load_japanese_vowels
        >>> train_paths, train_labels, test_paths, test_labels = load_japanese_vowels()
        >>> len(train_paths), train_labels.shape
        (270, (270,))
    """

    train_paths: list[np.ndarray]
    train_labels: np.ndarray
    test_paths: list[np.ndarray]
    test_labels: np.ndarray


class TimeSeries(NamedTuple):
    """One series: `values[i]` was measured at `times[i]`.

    Attributes:
        times: `(n,)`, increasing.
        values: `(n,)`.

    Examples:
        >>> from gpsig.datasets import load_mauna_loa
        >>> times, values = load_mauna_loa()
        >>> times.shape, values.shape
        ((2225,), (2225,))
    """

    times: np.ndarray
    values: np.ndarray


def load_japanese_vowels() -> LabelledPaths:
    """Load recordings of nine speakers saying two Japanese vowels; the task is to name the speaker.

    By M. Kudo, J. Toyama and M. Shimbo (1999), from the UCI Machine Learning Repository, under CC BY 4.0.

    Returns:
        270 training and 370 test paths, each a float64 array of 7 to 29 frames of 12 cepstrum coefficients, with
        the speakers as integers from 0 to 8.

    Examples:
        >>> from gpsig.datasets import load_japanese_vowels
        >>> vowels = load_japanese_vowels()
        >>> [path.shape for path in vowels.train_paths[:2]], vowels.train_labels[:2].tolist()
        ([(20, 12), (26, 12)], [0, 0])
    """
    with np.load(_FOLDER / "japanese_vowels.npz") as stored:
        return LabelledPaths(
            train_paths=_split_into_paths(stored["train_millionths"] / _MILLION, stored["train_lengths"]),
            train_labels=stored["train_labels"],
            test_paths=_split_into_paths(stored["test_millionths"] / _MILLION, stored["test_lengths"]),
            test_labels=stored["test_labels"],
        )


def load_mauna_loa() -> TimeSeries:
    """Load the weekly concentration of CO2 in the air at Mauna Loa, from 1958 to 2001.

    By C. D. Keeling and T. P. Whorf (2004), Carbon Dioxide Information Analysis Center; in the public domain.

    Returns:
        2,225 times in decimal years, and the concentrations in parts per million. The 59 weeks without a
        measurement are left out.

    Examples:
        >>> from gpsig.datasets import load_mauna_loa
        >>> years, co2 = load_mauna_loa()
        >>> print(f"{co2[0]} ppm in {years[0]:.2f}, {co2[-1]} ppm in {years[-1]:.2f}")
        316.1 ppm in 1958.24, 371.5 ppm in 2001.99
    """
    columns = [("date", "datetime64[D]"), ("co2", "float64")]
    weeks = np.genfromtxt(_FOLDER / "mauna_loa_co2.csv", delimiter=",", skip_header=1, dtype=columns)
    measured = np.isfinite(weeks["co2"])
    return TimeSeries(_decimal_years(weeks["date"][measured]), weeks["co2"][measured])


def _split_into_paths(points: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    ends = np.cumsum(lengths)
    return np.split(points, ends[:-1])


def _decimal_years(dates: np.ndarray) -> np.ndarray:
    years = dates.astype("datetime64[Y]")
    new_year = years.astype(dates.dtype)
    next_new_year = (years + 1).astype(dates.dtype)
    fraction = (dates - new_year) / (next_new_year - new_year)
    return _EPOCH_YEAR + years.astype(int) + fraction
