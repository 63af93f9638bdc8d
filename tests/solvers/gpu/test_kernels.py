"""The Triton kernels against the Torch reference, in Triton's interpreter and on a card."""

import os
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

import pytest
import torch

from gpsig.solvers.tile import Profile

pytest.importorskip("triton")
from tests.solvers.gpu.cases import Case, benchmark, check_gram, check_growing_edges, check_tile

MATERNS = ((Profile.MATERN_12, 1), (Profile.MATERN_32, 2), (Profile.MATERN_52, 1))
MIXED = ((Profile.INNER, 5), (Profile.RATIONAL, 2), (Profile.TABLE, 1))
RBF = ((Profile.GAUSSIAN, 4),)
WIDE_RBF = ((Profile.GAUSSIAN, 9),)
WIDE_MIXED = ((Profile.INNER, 3), (Profile.MATERN_12, 5), (Profile.RATIONAL, 2), (Profile.TABLE, 2))

# With one leaf, a strip has 4 rows up to order 4.
CASES = {
    "a warp of pairs and one more": Case("thread", (1, 3, 11), (6, 4), 4, ((Profile.GAUSSIAN, 4),), options="ragged"),
    "a single cell": Case("thread", (1, 1, 1), (2, 2), 1),
    "two bands of strips and a row more": Case("thread", (3, 1, 1), (26, 3), 1, options="ragged weights"),
    "an odd triangle, in several programs": Case("thread", (2, 5, 5), (2, 2), 1, options="upper same", lanes=4),
    "an even triangle of blocks": Case("thread", (2, 4, 4), (6, 3), options="upper edges weights"),
    "a trace from a low start": Case("thread", (5, 1, 1), (6, 6), options="same ragged traced low"),
    "a given static kernel": Case("stream", (2, 2, 3), (7, 4), options="given ragged weights"),
    "coincident points": Case("thread", leaves=MATERNS, terms=((0, 1), (2,)), options="same"),
    "sums and products": Case("thread", (2, 2, 2), (4, 3), leaves=MIXED, terms=((0, 1), (0, 2, 2), (1,))),
    "many features": Case("thread", order=1, leaves=((Profile.GAUSSIAN, 13),)),
    "the highest order": Case("thread", points=(3, 2), order=12),
    "float32": Case("thread", leaves=MIXED, terms=((0, 1), (2,)), options="same", dtype=torch.float32),
    "a single cell in a stream": Case("stream", (1, 1, 1), (2, 2), 1),
    "teams of three, and two lanes over": Case("stream", (1, 11, 3), (10, 4), 4, RBF, options="ragged", chunk=2),
    "a stream shorter than its team": Case("stream", (2, 1, 3), (22, 2), options="weights", chunk=3),
    "a team that fills a warp": Case("stream", (1, 1, 1), (128, 2), 1),
    "a team of several warps": Case("stream", (1, 2, 1), (19, 3), 1, lanes=4),
    "a streamed triangle, in several programs": Case(
        "stream", (2, 5, 5), (3, 3), 1, options="upper same ragged", lanes=4, chunk=2
    ),
    "streamed blocks": Case("stream", (1, 3, 3), (6, 3), options="upper edges weights", chunk=3),
    "streamed traces from a low start": Case("stream", (5, 1, 1), (7, 7), options="same ragged traced low"),
    "given blocks": Case("stream", (2, 1, 2), (5, 3), 1, options="given edges", chunk=2),
    "streamed coincident points": Case("stream", leaves=MATERNS, terms=((0, 1), (2,)), options="same", chunk=2),
    "streamed sums and products": Case("stream", (2, 2, 2), (4, 3), leaves=MIXED, terms=((0, 1), (0, 2, 2), (1,))),
    "a stream at the highest order": Case("stream", points=(3, 2), order=12),
    "a stream in float32": Case("stream", leaves=MIXED, terms=((0, 1), (2,)), options="same", dtype=torch.float32),
    "wide paths": Case("stream", (2, 2, 3), (5, 3), 4, WIDE_RBF, chunk=2),
    "a wide, ragged triangle": Case("stream", (1, 7, 7), (5, 5), 1, WIDE_RBF, options="upper same ragged", chunk=3),
    "wide paths far apart": Case("stream", (1, 2, 2), (5, 3), leaves=WIDE_RBF, options="apart"),
    "wide and rough": Case("stream", leaves=WIDE_MIXED, terms=((0, 1), (2, 3)), options="same"),
    "wide in float32": Case("stream", leaves=WIDE_MIXED, terms=((0, 1), (2, 3)), options="same", dtype=torch.float32),
    "levels of a ragged triangle": Case("thread", (1, 3, 3), (4, 4), 1, options="upper same ragged", depth=3),
    "levels of blocks": Case("thread", (1, 1, 2), (4, 3), 2, options="edges", depth=3),
    "streamed levels of a triangle": Case("stream", (1, 3, 3), (4, 4), 1, options="upper same ragged", depth=3),
    "streamed levels of given blocks": Case("stream", (1, 1, 2), (4, 3), 2, options="given edges", depth=3, chunk=2),
    "every corner": Case("stream", (2, 1, 2), (7, 3), options="gridded weights", chunk=2),
    "every corner of blocks": Case("stream", (2, 1, 1), (6, 3), 1, options="gridded edges"),
}


@pytest.fixture(scope="module")
def interpreter():
    """A process of its own, because Triton chooses between compiling and interpreting when it is imported."""
    pytest.importorskip("triton", minversion="3.9", reason="older interpreters fail with NumPy 2.4")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with patch.dict(os.environ, TRITON_INTERPRET="1"):
            pool.submit(int).result()
        yield pool


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.cuda)])
def run(request):
    if request.param == "cuda":
        return lambda check, *arguments: check("cuda", *arguments)
    pool = request.getfixturevalue("interpreter")
    return lambda check, *arguments: pool.submit(check, "cpu", *arguments).result()


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_the_reference(run, name):
    run(check_tile, CASES[name])


@pytest.mark.parametrize("mapping", ["thread", "stream"])
def test_a_normalised_gram_of_ragged_paths(run, mapping):
    run(check_gram, mapping, "rbf", (4, 1, 3), 2)


def test_the_pde_solution_under_a_plain_function(run):
    run(check_gram, "stream", "function", (2, 2), None)


@pytest.mark.parametrize("mapping", ["thread", "stream"])
def test_long_paths_on_the_wavefront(run, mapping):
    run(check_gram, mapping, "rbf", (5, 4), 1, 2)


@pytest.mark.parametrize(
    ("corners", "dtype"),
    [((0, 25), torch.float64), ((0, 5, 0), torch.float64), ((0, -9, 4), torch.float64), ((0, 10), torch.float32)],
    ids=["a steep line", "a retraced line", "a hump of either sign", "float32"],
)
def test_side_edges_that_grow_are_not_recovered(run, corners, dtype):
    run(check_growing_edges, corners, dtype)


def test_the_benchmark_runs(interpreter):
    card, *lines = interpreter.submit(benchmark, ["--toy", "--repeats=0"]).result().splitlines()
    figures = [re.split("value|gradients", line)[1].split() for line in lines if "float64" in line]
    assert card.startswith("Triton's interpreter")
    assert len(figures) == 4 and all(float(row[3]) < 1e-10 for row in figures)
