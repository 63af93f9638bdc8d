import copy
import pickle

import numpy as np
import pytest
import torch
from gpytorch import likelihoods
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.mlls import VariationalELBO
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpsig import SignatureKernel, pack
from gpsig.models import ExactPathGP, MulticlassLikelihood, VariationalPathGP
from gpsig.transforms import Lags
from tests.support.folders import STORED
from tests.support.path_data import LONE_SIGNATURE, pairs, walks

PATHS, TARGETS = walks(120)
TEST, TEST_TARGETS = walks(60, seed=1)
ROWS, Y, TEST_Y = pack(PATHS), TARGETS[:, 0], TEST_TARGETS[:, 0]
BETA = likelihoods.BetaLikelihood()


def fitted(targets=Y, *, paths=PATHS, epochs=15, **options):
    model = VariationalPathGP(paths, targets, inducing=20, **LONE_SIGNATURE | options)
    return model.fit(epochs=epochs, batch_size=60, verbose=False)


def own_kernel():
    return ScaleKernel(SignatureKernel(RBFKernel(), channels=2, order=2))


@pytest.mark.parametrize("kind", ["one", "two", "fixed noise"])
def test_with_every_path_inducing_it_is_the_exact_gp(kind):
    paths, targets = PATHS[:25], (TARGETS if kind == "two" else Y[:, None])[:25]
    noise = likelihoods.FixedNoiseGaussianLikelihood(torch.linspace(0.02, 0.2, 25)) if kind == "fixed noise" else None
    options = {"covar_module": own_kernel(), "likelihood": noise}
    exact, model = ExactPathGP(paths, targets, **options), VariationalPathGP(paths, targets, inducing=paths, **options)
    model.fit_posterior(batch_size=7, verbose=False)
    assert_close(model.predict(TEST), exact.predict(TEST), rtol=0, atol=1e-4)
    assert_close(model(TEST).covariance_matrix, exact.eval()(TEST).covariance_matrix, rtol=0, atol=1e-4)
    rows, targets = exact.train_inputs[0], exact.train_targets
    evidence = exact.likelihood(exact.train()(rows)).log_prob(targets) / 25
    fit, kl, _ = VariationalELBO(model.likelihood, model, 25, combine_terms=False)(model(rows), targets)
    assert 0 < evidence - (fit - kl) < 1e-4


def test_kl_divergence_matches_torch():
    posterior = fitted(Y.sign() + (Y > 0.5), likelihood="multiclass", epochs=2).variational_strategy
    q = MultivariateNormal(posterior.mean, precision_matrix=posterior.root @ posterior.root.mT)
    prior = MultivariateNormal(torch.zeros(20).double(), torch.eye(20).double())
    assert_close(posterior.kl_divergence(), kl_divergence(q, prior).sum())


@pytest.mark.parametrize("likelihood", ["bernoulli", "multiclass"])
def test_natural_steps_end_where_the_bound_is_flat(likelihood):
    labels = (Y > 0).long() + (Y > 0.5) * (likelihood == "multiclass")
    model = VariationalPathGP(PATHS, labels, likelihood=likelihood, inducing=10)
    model.fit(epochs=60, lr=0, natural_lr=0.5, verbose=False).train()
    VariationalELBO(model.likelihood, model, 120)(model(ROWS), labels).backward()
    assert model.variational_strategy.mean.grad.abs().max() < 1e-6
    assert model.variational_strategy.precision_root.grad.abs().max() < 1e-6


def test_multiclass_integrals_match_monte_carlo():
    mean = torch.randn(3, 3, dtype=torch.float64)
    variance = (0.2 + torch.rand_like(mean)).requires_grad_()
    latent, labels, likelihood = Normal(mean, variance.sqrt()), torch.tensor([0, 2, 1]), MulticlassLikelihood(3)
    log_probs = latent.rsample([200_000]).log_softmax(-1)
    expected, got = log_probs.mean(0)[range(3), labels], likelihood.expected_log_prob(labels, latent)
    assert_close(likelihood.marginal(latent).probs, log_probs.exp().mean(0), rtol=0, atol=3e-3)
    assert_close(got, expected, rtol=0, atol=0.03)
    slopes = (torch.autograd.grad(value.sum(), variance, retain_graph=True) for value in (got, expected))
    assert_close(*slopes, rtol=0, atol=0.01)


def test_regression_in_any_units_with_short_learned_inducing_paths():
    start = VariationalPathGP(PATHS, Y, inducing=20, transform=Lags(1)).variational_strategy.inducing_points
    model = fitted(transform=Lags(1))
    moved = model.variational_strategy.inducing_points
    assert moved.shape == (20, 6 * 5) and (moved != start).all()
    mean, variance = model.predict(TEST)
    assert (mean - TEST_Y).std() < 0.4 * TEST_Y.std()
    other = fitted(Y * 1e-9, paths=[1e6 * path for path in PATHS], transform=Lags(1))
    small_mean, small_variance = other.predict([1e6 * path for path in TEST])
    assert_close((small_mean * 1e9, small_variance * 1e18), (mean, variance))


@pytest.mark.parametrize(
    ("likelihood", "edges"),
    [
        ("bernoulli", [0]),
        ("multiclass", [-0.4, 0.4]),
        (likelihoods.BernoulliLikelihood(), [0]),
        (likelihoods.SoftmaxLikelihood(num_features=3, num_classes=3), [-0.4, 0.4]),
    ],
)
def test_classification_with_text_labels(likelihood, edges):
    names = np.array(["down", "level", "up"])
    model = fitted(names[np.digitize(Y, edges)], likelihood=likelihood, epochs=30)
    probs = model.predict_proba(TEST)
    assert model.classes == list(names[: len(edges) + 1])
    assert (probs.argmax(1).numpy() == np.digitize(TEST_Y, edges)).mean() > 0.7
    assert_close(model.predict_proba(TEST[:3]), probs[:3])  # as many paths as classes


@pytest.mark.parametrize(
    ("likelihood", "targets"),
    [
        (likelihoods.StudentTLikelihood().initialize(noise=0.05), Y.where(torch.arange(120) % 15 > 0, 4.0)),
        (likelihoods.LaplaceLikelihood().initialize(noise=0.05), Y),
        (likelihoods.BetaLikelihood().initialize(scale=20.0), Y.sigmoid()),
        (likelihoods.MultitaskGaussianLikelihood(2), TARGETS),
    ],
)
def test_other_likelihoods(likelihood, targets):
    mean = fitted(targets, likelihood=likelihood).predict(TEST)[0].view(60, -1)[:, 0]
    assert np.corrcoef(mean, TEST_Y)[0, 1] > 0.85


def test_any_optimiser_can_train_it():
    model = VariationalPathGP(PATHS, Y, inducing=12)
    elbo, adam = VariationalELBO(model.likelihood, model, 120), torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(40):
        adam.zero_grad()
        (-elbo(model(ROWS), Y)).backward()
        adam.step()
    assert (model.predict(TEST)[0] - TEST_Y).std() < 0.5 * TEST_Y.std()


def test_classes_share_one_gram_and_a_fixed_one_is_solved_once(solved):
    model = VariationalPathGP(PATHS, np.arange(120) % 5, likelihood="multiclass", inducing=10, **LONE_SIGNATURE)
    solved.clear()
    model.fit(epochs=1, batch_size=40, verbose=False)
    assert {tile.x.points.shape[2] for tile in solved if tile.upper} == {6}
    assert pairs(solved) == 3 * 45 + 120 * 10
    model.predict_proba(TEST), model.predict(TEST)
    assert pairs(solved) == 45 + 2 * 60 * 10
    kernel = own_kernel().requires_grad_(False)
    model = VariationalPathGP(
        PATHS, Y > 0, likelihood="bernoulli", covar_module=kernel, inducing=ROWS[:10], learn_inducing=False
    )
    model.fit(epochs=1, batch_size=40, verbose=False)
    assert pairs(solved) == 45 + 120 * 10 and torch.equal(model.variational_strategy.inducing_points, ROWS[:10])


def test_every_source_of_batches_gives_the_same_fit():
    def fit(batches, **options):
        return VariationalPathGP(PATHS[:30], Y[:30], inducing=8, views=["ending"]).fit(
            batches, epochs=1, verbose=False, **options
        )

    ragged = [(PATHS[i : i + 50], Y[i : i + 50].numpy()) for i in (0, 50, 100)]
    expected = fit(ragged).predict(TEST)
    assert_close(fit(iter(ragged), num_paths=120).predict(TEST), expected)
    with_nan_tails = pad_sequence(list(map(torch.as_tensor, PATHS)), batch_first=True, padding_value=torch.nan)
    for data in (ROWS, with_nan_tails):
        assert_close(fit(DataLoader(TensorDataset(data, Y), batch_size=50)).predict(TEST), expected)


def test_streamed_batches_are_let_go():
    held, most = [], []

    def stream():
        for _ in range(12):
            rows = ROWS[:20].clone()
            held.append(torch.multiprocessing.reductions.StorageWeakRef(rows.untyped_storage()))
            most.append(sum(not reference.expired() for reference in held))
            yield rows, Y[:20]

    VariationalPathGP(PATHS, Y, inducing=8, views=["ending"]).fit(stream(), num_paths=240, verbose=False)
    assert len(most) == 12 and max(most) <= 3


def test_fit_leaves_the_global_generator_alone_and_copies_agree():
    state = torch.get_rng_state()
    model = fitted(epochs=1)
    assert torch.equal(state, torch.get_rng_state())
    other = VariationalPathGP([path[:3] for path in PATHS], Y * 2, inducing=20)
    other.load_state_dict(model.state_dict())
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin.predict(TEST), model.predict(TEST))


def test_a_state_dict_of_the_first_release_gives_its_predictions():
    stored = torch.load(STORED / "variational_state.pt")
    model = VariationalPathGP(PATHS, np.arange(120) % 3, likelihood="multiclass", inducing=6)
    model.load_state_dict(stored["state"])
    assert_close(model.predict(TEST[:7]), (stored["mean"], stored["variance"]))
    assert_close(model.predict_proba(TEST[:7]), stored["probabilities"])


def test_the_data_follows_the_model_to_another_dtype():
    model = VariationalPathGP(PATHS, Y, inducing=4).condition_on_observations(TEST[:2], TEST_Y[:2]).float()
    assert model.train_inputs[0].dtype == model.train_targets.dtype == model.predict(TEST)[0].dtype == torch.float32


def small(targets=Y, **options):
    return VariationalPathGP(PATHS, targets, **{"inducing": 4} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: small(likelihood="binomial"), "must be one of"),
        (lambda: small(np.arange(120) % 3, likelihood="bernoulli"), "needs 2 classes, but there are 3"),
        (lambda: small(["a"] * 120, likelihood="multiclass"), "there are 1"),
        (lambda: small(["a", "b", None] * 40, likelihood="multiclass"), "label of path 2 is missing"),
        (lambda: small(["a", "b"], likelihood="multiclass"), "120 paths but 2 labels"),
        (lambda: small(Y > 0, likelihood="bernoulli").fit([(ROWS[:1], [7])], lr=0), "label 7"),
        (lambda: small(Y > 0, likelihood="bernoulli").fit_posterior(), "no closed-form"),
        (lambda: small().predict_proba(TEST), "Use predict"),
        (lambda: small(inducing=0), "at least 1"),
        (lambda: small().fit(iter([(ROWS, Y)])), "num_paths"),
        (lambda: small().fit(iter([(ROWS, Y)]), num_paths=120, epochs=2), "only once"),
        (lambda: small(Y.sigmoid().index_fill(0, torch.tensor(57), 1), likelihood=BETA), "path 57 is 1.0"),
        (lambda: small(Y.sigmoid(), likelihood=BETA).fit([(ROWS[:2], [0.5, -2])], lr=0), "path 1 is -2.0"),
        (lambda: small(covar_module=own_kernel(), views=["ending"]), "views and length would be ignored"),
        (lambda: small(**LONE_SIGNATURE).fit(iter([]), num_paths=120), "no path"),
        (lambda: small().fit([ROWS]), "Each batch"),
        (lambda: small(**LONE_SIGNATURE).fit([(ROWS, TARGETS)]), "1 outputs"),
        (lambda: small().fit(natural_lr=2), "natural_lr"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("likelihood", "targets"), [("gaussian", TARGETS), ("bernoulli", Y > 0), ("multiclass", Y > 0)]
)
def test_cuda_agrees_with_the_cpu(likelihood, targets, tmp_path, short_start):
    model = small(targets, likelihood=likelihood)
    on_gpu = copy.deepcopy(model).cuda().fit(epochs=3, checkpoint=tmp_path / "run.pt", verbose=False)
    assert_close(on_gpu.predict(TEST), model.fit(epochs=3, verbose=False).predict(TEST), check_device=False)
