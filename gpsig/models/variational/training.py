"""A variational fit: its default sizes, its loop and objective, and the one pass that is exact for Gaussian noise."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from gpsig.data.ends import has_plain_padding
from gpsig.errors import NumericalError
from gpsig.gp import entries
from gpsig.gp.correlations import covariance_of
from gpsig.gp.covariances import Covariance
from gpsig.gp.gaussian import cholesky
from gpsig.gp.inducing import project_rows
from gpsig.gp.likelihoods.classes import MulticlassLikelihood
from gpsig.gp.likelihoods.noise import CorrelatedGaussianLikelihood
from gpsig.gp.priors import LogPrior
from gpsig.kernels.base import is_gpsigs_own
from gpsig.models.outputs import GAUSSIAN_LIKELIHOODS, needs_splitting, sample_positions, split_outputs
from gpsig.models.saving import layout_of
from gpsig.models.variational.batches import Batches, Minibatch, OwnBatches
from gpsig.models.variational.checkpoints import (
    Checkpoint,
    Progress,
    RunOptions,
    learned_parameters,
    settings_of,
    state_shapes,
)
from gpsig.models.variational.inducing import PATHS_AT_ONCE, Evidence, NaturalStep, Projections, require_room
from gpsig.models.variational.start import held_parameters, needs_steps, start, start_from_targets
from gpsig.models.variational.targets import ADDITIVE_NOISE
from gpsig.runtime.autograd import frozen
from gpsig.runtime.distributed import (
    all_agree,
    alone,
    count_processes,
    on_first_process,
    own_rank,
    summed,
    take_first_state,
)
from gpsig.runtime.options import check_integer
from gpsig.runtime.postponing import StepRunner
from gpsig.transforms.features import expecting_plain_padding

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP


USUAL_BATCH = 256
# A card takes little longer over a larger batch. It gets one as far as that leaves an epoch enough steps.
LARGEST_CARD_BATCH = 4096
LEAST_STEPS_IN_EPOCH = 32

# By default, a fit sees this many paths, in at most this many epochs.
DEFAULT_PATHS = 100_000
MOST_DEFAULT_EPOCHS = 300
SHARE_AFTER_START = 0.3  # of both, where the kernel is learned already

ADAM_BETAS = (0.9, 0.99)
LONGEST_NATURAL_STEP = 1.0  # in the function at any inducing path

# These keep the random numbers for reading an epoch apart from those for taking a step.
READING_STREAM = 0
STEP_STREAM = 1


def default_batch_size(count: int, device: torch.device, checkpoint: Checkpoint | None) -> int:
    """For `count` training paths. A run that began with the usual size, on any device, goes on with it."""
    size = min(LARGEST_CARD_BATCH, count // LEAST_STEPS_IN_EPOCH)
    if device.type != "cuda" or size <= USUAL_BATCH:
        return USUAL_BATCH
    began_with_usual = checkpoint is not None and checkpoint.stored_batch_size == USUAL_BATCH
    return USUAL_BATCH if began_with_usual else size


def paths_in_epoch(batches: Batches, num_paths: int | None) -> int:
    """The option `num_paths`, checked, or its default."""
    if num_paths is not None:
        return check_integer("num_paths", num_paths, least=1)
    counted = batches.count()
    if counted is None:
        raise ValueError("These batches cannot be counted unread. Pass num_paths=, the paths in one pass.")
    if counted == 0:
        raise ValueError("The batches hold no path. Pass at least one.")
    return counted


def epochs_to_run(batches: Batches, epochs: int | None, num_paths: int, enlargement: float, from_sample: bool) -> int:
    """The option `epochs`, checked, or its default. An `enlargement` of the default batch costs that no steps."""
    if epochs is None:
        if from_sample and isinstance(batches, OwnBatches) and not needs_steps(batches.model):
            return 0
        share = SHARE_AFTER_START if from_sample else 1
        wanted = min(MOST_DEFAULT_EPOCHS, enlargement * DEFAULT_PATHS / num_paths)
        return 1 if batches.is_single_use else math.ceil(share * wanted)
    epochs = check_integer("epochs", epochs, least=1)
    if batches.is_single_use and epochs > 1:
        raise ValueError("An iterator can be read only once. For more epochs, pass a DataLoader or a list.")
    return epochs


@torch.enable_grad()
def train(
    model: VariationalPathGP, batches: Batches, options: RunOptions, checkpoint: Checkpoint | None, verbose: bool
) -> None:
    """Train from the model's present state, or from the checkpoint's, and end in evaluation mode."""
    posterior = model.variational_strategy
    roots, size, _ = posterior.precision_root.shape
    require_room(size, roots, posterior.mean, min(options.num_paths, PATHS_AT_ONCE))
    # Natural steps train these two, so they need no gradients of their own.
    with frozen([posterior.mean, posterior.precision_root]):
        _start_alike(model)
        trainer = Trainer(model, batches, options, checkpoint)
        try:
            trainer.run(verbose)
        finally:
            model.zero_grad()
            model.eval()


@torch.enable_grad()
def solve_posterior(model: VariationalPathGP, batches: Batches, verbose: bool) -> None:
    """One natural step of rate 1 on the evidence of a whole pass, which is exact for Gaussian noise."""
    posterior = model.variational_strategy
    model.eval()
    _start_alike(model)
    with frozen(model.parameters()), _progress_bar(batches.count(), verbose) as bar:
        objective = _Objective(model)
        total = Evidence(torch.zeros_like(posterior.mean), torch.zeros_like(posterior.precision_root))
        runner = StepRunner()
        paths = 0
        for batch in batches.epoch(0):
            evidence, _ = runner.run(partial(_evidence_of, batch, objective))
            total.gradient.add_(evidence.gradient)
            total.curvature.add_(evidence.curvature)
            paths += batch.total
            bar.update(batch.total)
        if paths == 0:
            raise ValueError("The batches gave no path.")
        step = posterior.natural_step(_over_all_processes(total), rate=1.0)
        posterior.take(step, is_valid=bool(step.is_valid))


def _evidence_of(batch: Minibatch, objective: _Objective) -> tuple[Evidence, list[Tensor]]:
    objective(batch, likelihood_weight=1.0, prior_weight=0.0).backward()
    return objective.evidence(1.0), [objective.log_likelihood]


class Trainer:
    """One run: natural-gradient steps on the posterior, and Adam's on all else. Making it takes up any checkpoint."""

    def __init__(
        self, model: VariationalPathGP, batches: Batches, options: RunOptions, checkpoint: Checkpoint | None
    ) -> None:
        self.model = model
        self.batches = batches
        self.options = options
        self.checkpoint = checkpoint
        self._paths_in_run = options.epochs * options.num_paths
        if checkpoint is not None:  # this comes first, since it may replace some of the model's parameters
            checkpoint.match(model, settings_of(model, batches, options))
        self.learned = list(learned_parameters(model).values())
        # Adam refuses an empty list of parameters, but not an empty group.
        self.adam = torch.optim.Adam([{"params": self.learned}], lr=options.lr, betas=ADAM_BETAS, fused=True)
        # A process that ran a step again on its own would leave the others waiting for it.
        self.runner = StepRunner(postpone=count_processes() == 1)
        self.progress = Progress() if checkpoint is None else checkpoint.resume(model, self.adam)

    def run(self, verbose: bool) -> None:
        # A file that cannot be written should fail before the work, not after it.
        self._save()
        if self.progress.steps == 0:
            self._start(verbose)
        if self.progress.epoch < self.options.epochs:
            with frozen(held_parameters(self.model) if self.options.from_sample else []):
                self._run_epochs(verbose)
        self._save()

    def _start(self, verbose: bool) -> None:
        model = self.model
        may_learn = self.options.lr > 0
        if self.options.from_sample:
            on_first_process(alone()(lambda: start(model, may_learn=may_learn, verbose=verbose)))
        elif may_learn and needs_splitting(model):
            _split_outputs(model.train(), self.batches)
        elif may_learn:
            start_from_targets(model)
        _start_alike(model)

    def _run_epochs(self, verbose: bool) -> None:
        self.model.train()
        self.objective = _Objective(self.model, self._lasting_projections())
        self.shared_objective: nn.Module = self.objective
        if count_processes() > 1 and learned_parameters(self.model):
            self.shared_objective = DistributedDataParallel(self.objective, init_sync=False, static_graph=True)
        is_plain = isinstance(self.batches, OwnBatches) and has_plain_padding(self.model._training.paths)
        with (
            _progress_bar(self._paths_in_run, verbose, done=self.progress.paths) as bar,
            expecting_plain_padding(self.model.features, is_plain),
        ):
            while self.progress.epoch < self.options.epochs:
                self._run_epoch(bar)

    def _lasting_projections(self) -> Projections | None:
        """Those of the paths, if the steps would compute the same again. A user's transform may draw random numbers."""
        model = self.model
        if not self.options.from_sample or not isinstance(self.batches, OwnBatches):
            return None
        moving = [model.variational_strategy.raw_inducing_points, *model.features.parameters()]
        is_fixed = is_gpsigs_own(model._options.transform) and not any(each.requires_grad for each in moving)
        return self.batches.projections if is_fixed else None

    def _run_epoch(self, bar: tqdm) -> None:
        progress = self.progress
        if self.batches.generator is not None and progress.shuffle_state is not None:
            self.batches.generator.set_state(progress.shuffle_state)
        progress.shuffle_state = self._shuffle_state()
        with self._seeded(READING_STREAM, progress.epoch):
            for batch in self.batches.epoch(progress.epoch, skip=progress.steps_in_epoch):
                log_likelihood = self._step(batch)
                progress.steps_in_epoch += 1
                progress.steps += 1
                progress.paths += batch.total
                bar.set_postfix(log_likelihood=f"{log_likelihood:.3f}", refresh=False)
                bar.update(batch.total)
                if self.checkpoint is not None and progress.steps % self.checkpoint.save_every == 0:
                    self._save()
        if progress.steps_in_epoch == 0:
            raise ValueError(f"The batches gave no path in epoch {progress.epoch + 1}.")
        progress.epoch += 1
        progress.steps_in_epoch = 0
        progress.shuffle_state = self._shuffle_state()

    def _step(self, batch: Minibatch) -> float:
        """Update everything from one batch, and return its expected log-likelihood for each path."""
        options = self.options
        fraction_done = min(self.progress.paths / self._paths_in_run, 1)
        decay = (1 + math.cos(math.pi * fraction_done)) / 2
        # This floor makes the last steps an average over about one pass.
        least_rate = min(options.natural_lr, batch.total / options.num_paths)
        natural_rate = max(options.natural_lr * decay, least_rate)

        step, (log_likelihood, gradient_size, is_valid) = self.runner.run(lambda: self._prepare(batch, natural_rate))
        if not math.isfinite(log_likelihood + gradient_size):
            raise NumericalError("The evidence bound or its gradient is not finite. Check the targets, or lower lr.")
        posterior = self.model.variational_strategy
        posterior.take(step, is_valid=bool(is_valid))
        likelihood = self.model.likelihood
        if isinstance(likelihood, MulticlassLikelihood) and likelihood.mixing_weights is None:
            # A softmax ignores a shift common to all classes, so its best value is 0; steps would only creep there.
            posterior.mean.sub_(posterior.mean.mean(0))
        self.adam.param_groups[0]["lr"] = options.lr * decay
        self.adam.step()
        return log_likelihood / batch.total

    def _prepare(self, batch: Minibatch, natural_rate: float) -> tuple[NaturalStep, list[Tensor]]:
        """Find the gradients and the natural step, and move nothing. The scalars say whether it is safe to."""
        num_paths = self.options.num_paths
        processes = count_processes()
        for parameter in self.learned:
            parameter.grad = None
        with self._seeded(STEP_STREAM, self.progress.steps):
            # DistributedDataParallel averages over processes, so each one's sum is weighted up by their number.
            loss = self.shared_objective(batch, likelihood_weight=-processes / batch.total, prior_weight=-1 / num_paths)
            loss.backward()
        # The factor turns slopes of the loss into those of the whole data's log-likelihood.
        evidence = _over_all_processes(self.objective.evidence(-num_paths / processes))
        log_likelihood = summed(self.objective.log_likelihood.detach().clone())
        gradients = [parameter.grad for parameter in self.learned if parameter.grad is not None]
        gradient_size = torch.nn.utils.get_total_norm([evidence.gradient, *gradients])
        step = self._shortened(self.model.variational_strategy.natural_step(evidence, natural_rate))
        return step, [log_likelihood, gradient_size, step.is_valid]

    @torch.no_grad()
    def _shortened(self, step: NaturalStep) -> NaturalStep:
        """A natural step trusts the present curvature all the way. That of counts or of outliers soon changes."""
        model = self.model
        if model.classes is not None or isinstance(model.likelihood, GAUSSIAN_LIKELIHOODS):
            return step
        mean = model.variational_strategy.mean
        root = self.objective.inducing_root
        # Under additive noise the function has no unit but its prior deviation.
        unit = root.square().sum(-1).mean().sqrt() if isinstance(model.likelihood, ADDITIVE_NOISE) else 1
        change = ((step.mean - mean) @ root.T).abs().amax(-1, keepdim=True) / unit
        return step._replace(mean=mean.lerp(step.mean, (LONGEST_NATURAL_STEP / change).clamp_max(1)))

    def _save(self) -> None:
        if self.checkpoint is not None:
            self.checkpoint.save(self.model, self.adam, self.progress)

    def _shuffle_state(self) -> Tensor | None:
        generator = self.batches.generator
        return None if generator is None else generator.get_state()

    @contextmanager
    def _seeded(self, stream: int, number: int) -> Iterator[None]:
        """Seed Torch's generators for one epoch or step, as a resumed run would, and put them back afterwards."""
        key = [self.options.seed, own_rank(), stream, number]
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        device = self.model.target_scale.device
        on_card = device.type == "cuda"
        with torch.random.fork_rng([device] if on_card else []):
            torch.default_generator.manual_seed(seed)
            if on_card:
                torch.cuda.default_generators[device.index].manual_seed(seed)
            yield


@torch.no_grad()
def _split_outputs(model: VariationalPathGP, batches: Batches) -> None:
    """On the part of the Gram that the inducing paths hold, since the bound takes the rest for noise."""
    row_groups, targets, *_ = batches.training_paths_at(sample_positions(model.train_targets))
    inducing = model._inducing_block()
    projection = torch.cat([project_rows(inducing, model._gram, model._embedded(rows))[0] for rows in row_groups], -1)
    prior_mean = torch.cat([model._prior_mean(rows) for rows in row_groups])
    split_outputs(model, projection.T @ projection, model._standardised(targets) - prior_mean)


def _start_alike(model: VariationalPathGP) -> None:
    """Give every process the first one's values, since each may have started from its own sample."""
    if count_processes() == 1:
        return
    if not all_agree([state_shapes(model), list(learned_parameters(model)), layout_of(model)]):
        raise ValueError(
            "The processes built different models from their samples. Give each the same sample, or the same "
            "columns, categories, classes=, add_time= and number of inducing paths."
        )
    take_first_state(model)


def _over_all_processes(evidence: Evidence) -> Evidence:
    return Evidence(summed(evidence.gradient), summed(evidence.curvature))


def _progress_bar(paths: int | None, verbose: bool, done: int = 0) -> tqdm:
    hidden = not verbose or own_rank() > 0
    return tqdm(total=paths, initial=done, desc="Fitting", unit=" paths", unit_scale=True, disable=hidden)


class _Objective(nn.Module):
    """A batch's expected log-likelihood, plus the log priors. It is a module so that processes can share it.

    That is the part of the evidence lower bound that is differentiated: natural steps take care of the KL divergence.
    It keeps the last batch's marginals, whose gradients give that step. `projections` are those of the model's own
    paths, if those are the batches and nothing that they depend on is learned.
    """

    def __init__(self, model: VariationalPathGP, projections: Projections | None = None) -> None:
        super().__init__()
        self.model = model
        self.projections = projections
        self.log_prior = LogPrior(model)
        inputs_of_gram = [model.variational_strategy.raw_inducing_points, *model.covar_module.parameters()]
        gram_is_learned = any(parameter.requires_grad for parameter in inputs_of_gram)
        self.fixed_inducing = None if gram_is_learned else model._inducing_block()

    def forward(self, batch: Minibatch, *, likelihood_weight: float, prior_weight: float) -> Tensor:
        model = self.model
        targets = batch.targets
        inducing = model._inducing_block() if self.fixed_inducing is None else self.fixed_inducing
        inducing.white_residual = model.variational_strategy.mean.detach().T
        self.inducing_root = inducing.root.detach()

        # Each output is taken in units of its signal's standard deviation.
        signal_std = None if model.output_covariance is None else model.output_covariance.variance.sqrt()
        projections, means, variances = [], [], []
        for group, rows in enumerate(batch.row_groups):
            if self.projections is None or batch.positions is None:
                projection, left_open = project_rows(inducing, model._gram, model._embedded(rows))
            else:
                projection, left_open = self.projections.of(batch.positions[group], rows)
            shift, variance = inducing.marginals(projection, left_open)
            prior_mean = model._prior_mean(rows)
            projections.append(projection)
            means.append(shift + (prior_mean if signal_std is None else prior_mean / signal_std))
            variances.append(variance)
        self.projection = _joined(projections, axis=-1)
        self.mean = _joined(means, axis=-2)
        self.variance = _joined(variances, axis=-1)
        for moment in (self.mean, self.variance):
            moment.requires_grad_().retain_grad()

        mean = self.mean
        variance = self.variance
        scale = model.target_scale
        if signal_std is not None:
            mean = mean * signal_std
            scale = scale * signal_std
        # The bound has a term for each path on its own, so the covariance between paths plays no part.
        latent = model._in_target_units(mean, Covariance(variance.diag_embed, lambda: variance, scale, mean.shape[:-1]))
        known_noise = {} if batch.noise is None else {"noise": batch.noise}
        log_likelihood = model.likelihood.expected_log_prob(targets, latent, **known_noise).sum()
        if isinstance(model.likelihood, CorrelatedGaussianLikelihood):
            log_likelihood = log_likelihood + _gain_from_correlation(model.likelihood, targets, latent)
        self.log_likelihood = 0 * log_likelihood if batch.is_stand_in else log_likelihood
        return self.log_prior.add_to(likelihood_weight * self.log_likelihood, prior_weight)

    def evidence(self, factor: float) -> Evidence:
        """After a backward pass, the last batch's evidence for `factor` times what was differentiated."""
        moments = (self.mean, self.variance)
        slopes = [torch.zeros_like(moment) if moment.grad is None else moment.grad * factor for moment in moments]
        return self.model.variational_strategy.evidence(self.projection, *slopes)


def _gain_from_correlation(
    likelihood: CorrelatedGaussianLikelihood, targets: Tensor, latent: MultivariateNormal
) -> Tensor:
    """A term of value 0, whose gradient is that of the expected log-likelihood in the noise's correlation alone.

    All else is learned from each output on its own, so that one output cannot make another's intervals too narrow.
    """
    correlation = likelihood.correlation
    is_observed = entries.observed(targets)
    with torch.no_grad():
        errors = ((targets - latent.mean) / likelihood.variance.sqrt()).where(is_observed, 0)
        uncertainty = (latent.variance / likelihood.variance).where(is_observed, 0)
        products = errors[:, :, None] * errors[:, None, :] + covariance_of(correlation, uncertainty)
        precision = torch.cholesky_inverse(cholesky(entries.without_missing(correlation, is_observed)))
        slopes = (precision @ products @ precision - precision).sum(0) / 2
    # A missing output's row of the precision is the identity's, which reaches only the constant diagonal.
    return (slopes * (correlation - correlation.detach())).sum()


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    """`torch.cat`, which would copy even a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
