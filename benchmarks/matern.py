"""The Matérn kernel's accuracy against mpmath, its speed against scikit-learn, and the speed of sampling."""

import itertools
from functools import partial

import mpmath
import numpy as np
import torch
from measuring import machine, seconds
from recording import report
from sklearn.gaussian_process.kernels import Matern

from gpsig import FractionalBrownianKernel, MaternKernel
from gpsig.processes import sample
from gpsig.solvers.table import matern_table


def bessel_form(r, nu, order=None):
    z = mpmath.sqrt(2 * nu) * r
    return 2 ** (1 - nu) / mpmath.gamma(nu) * z**nu * mpmath.besselk(nu if order is None else order, z)


@mpmath.workdps(100)  # mpmath's Bessel function loses some 50 digits at large orders
def accuracy():
    rng, worst, h = np.random.default_rng(0), np.zeros(3), mpmath.mpf(1e-12)
    for nu in np.geomspace(0.05, 200.1, 12):
        distances = np.concatenate([10 ** rng.uniform(-40, -1, 10), rng.uniform(0.1, 8, 30), [30, 1e3]])
        r = torch.tensor(distances)[:, None, None].requires_grad_()
        kernel = MaternKernel(learn_nu=True, batch_shape=[len(r)]).double().initialize(nu=nu, lengthscale=1.0)
        values = kernel(r, torch.zeros_like(r)).to_dense()
        values.sum().backward()
        found = torch.stack([values.detach().flatten(), r.grad.flatten(), kernel.raw_nu.grad / nu], dim=1).numpy()
        order = mpmath.mpf(nu)
        for distance, row in zip(distances, found, strict=True):
            k = partial(bessel_form, distance)
            d_r, d_nu = -mpmath.sqrt(2 * order) * k(order, order - 1), (k(order + h) - k(order - h)) / (2 * h)
            exact = np.array([k(order), d_r, d_nu], dtype=float)
            worst = np.maximum(worst, np.abs(row - exact) / np.maximum(1, np.abs(exact)))
    names = "k", "dk/dr", "dk/dnu"
    return [{"of": name, "largest error, relative above 1": error} for name, error in zip(names, worst, strict=True)]


def matrix_speed():
    for dimensions in (1, 5):
        x = torch.randn(2000, dimensions, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        fixed, learned = (MaternKernel(1.2, learn_nu=learn, lengthscale=1.0).double() for learn in (False, True))
        calls = (
            torch.no_grad()(lambda x=x, kernel=fixed: kernel(x).to_dense()),
            lambda x=x, kernel=learned: kernel(x).to_dense().sum().backward(),
            partial(Matern(1.0, nu=1.2), x.numpy()),
        )
        ours, trained, theirs = seconds(*calls)
        times = {"ms": 1e3 * ours, "ms with gradients": 1e3 * trained, "scikit-learn's time over ours": theirs / ours}
        yield {"job": f"2,000 x 2,000 in {dimensions}-d, nu = 1.2"} | times
    fresh = (torch.tensor(1.2 + 1e-6 * i, dtype=torch.float64) for i in itertools.count())
    yield {"job": "The table for a new nu", "ms": 1e3 * seconds(lambda: matern_table(next(fresh)))[0]}


def sampling_speed():
    times = np.linspace(0, 1, 10**6)
    for name, kernel, start in [
        ("Matérn 0.2", MaternKernel(0.2, lengthscale=1 / 3), 0),
        ("Matérn 3/2", MaternKernel(1.5, lengthscale=1 / 3), 0),
        ("fractional Brownian 0.3 on [0, 1]", FractionalBrownianKernel(0.3), 0),
        ("fractional Brownian 0.3 on [1, 2]", FractionalBrownianKernel(0.3), 1),
    ]:
        yield {"a million points of": name, "seconds": seconds(partial(sample, kernel, times + start))[0]}


if __name__ == "__main__":
    print(machine())
    report("matern_accuracy", accuracy())
    report("matern_speed", matrix_speed())
    report("sampling", sampling_speed())
