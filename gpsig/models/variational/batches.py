"""The minibatches of a variational fit, in a sequence that a resumed run can repeat, shared out among processes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from scipy.stats import chi2_contingency
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from gpsig.data.targets import class_positions, read_labels, read_targets
from gpsig.data.typing import CovariatesLike, LabelsLike, Numbers, PathsLike, TimesLike
from gpsig.models.inputs.row_format import Inputs
from gpsig.models.outputs import without_lone_output_axis
from gpsig.models.variational.inducing import Projections
from gpsig.models.variational.targets import check_support
from gpsig.runtime.devices import cpu_by_default
from gpsig.runtime.distributed import count_processes, own_rank, summed
from gpsig.runtime.options import check_integer

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP

REMEMBERED_BATCHES = 8  # about as many as natural steps at their first rate remember
# Between those and the earlier ones, Cramér's V squared is 0 for a shuffled stream and 1 for a sorted one.
MOST_ASSOCIATION = 0.25
FALSE_ALARMS = 1e-9

# `(paths, targets)`, then optionally times or None, and then covariates, as a tuple or a list.
BatchLike: TypeAlias = Sequence[PathsLike | Numbers | LabelsLike | TimesLike | CovariatesLike | None]


class Minibatch(NamedTuple):
    """The `n` paths that this process has for one step."""

    row_groups: list[Tensor]  # (count, width) rows, in groups of like length; usually there is only one
    targets: Tensor  # as the likelihood takes them, one group after another
    noise: Tensor | None = None  # (n,) variances, if the likelihood's noise is fixed
    positions: list[Tensor] | None = None  # of each group among the model's own paths, if it comes from those
    total: int = 0  # paths in the step, over all processes
    is_stand_in: bool = False  # which counts for nothing, and lets a process with no paths keep up with the others


class Batches:
    """A source of batches."""

    size: int | None = None  # the `batch_size`, if it is known
    generator: torch.Generator | None = None  # the source's own for shuffling, if it has one
    is_single_use = False

    def __init__(self, model: VariationalPathGP) -> None:
        if model._observations:
            raise ValueError("A conditioned model cannot be fitted. Make a model of all the paths, and fit that.")
        self.model = model
        self.has_fixed_noise = isinstance(model.likelihood, FixedNoiseGaussianLikelihood)
        self.reads_fixed_columns = model._reads_fixed_columns()

    def count(self) -> int | None:
        """The paths in one pass over all processes, where that can be told without reading them."""
        raise NotImplementedError

    def epoch(self, number: int, skip: int = 0) -> Iterator[Minibatch]:
        """The batches of one pass, without the first `skip`. It goes on until no process has any path left."""
        for share in chain(self._shares(number, skip), repeat(None)):
            total = self._total(0 if share is None else len(share.targets))
            if total == 0:
                return
            if share is None:
                shortest = self.model._training.paths.lengths.argmin(0, keepdim=True)
                share = self.training_paths_at(shortest)._replace(is_stand_in=True)
            yield share._replace(total=total)

    def _shares(self, epoch: int, skip: int) -> Iterator[Minibatch | None]:
        """This process's share of each step, or None where that is empty."""
        raise NotImplementedError

    def _total(self, count: int) -> int:
        if count_processes() == 1:
            return count
        return int(summed(torch.tensor(count, device=self.model.target_scale.device)))

    def training_paths_at(self, positions: Tensor) -> Minibatch:
        """Some of the paths that the model was made with."""
        model = self.model
        targets = model.train_targets[positions]
        noise = model.likelihood.noise_covar.noise[positions] if self.has_fixed_noise else None
        if self._training_rows is not None:
            return Minibatch([self._training_rows[positions]], targets, noise, [positions])
        row_groups, within = self._padded(model._training[positions], model._training.paths.longest)
        order = torch.cat(within)
        noise = None if noise is None else noise[order]
        return Minibatch(row_groups, targets[order], noise, [positions[each] for each in within])

    @cached_property
    def _training_rows(self) -> Tensor | None:
        """The whole training set, if it is cheap to pad. One operation then takes a batch from it."""
        is_cheap = len(self.model._training.paths.chunks()) == 1
        return self.model.train_inputs[0] if is_cheap else None

    def _padded(self, inputs: Inputs, full_length: int) -> tuple[list[Tensor], list[Tensor]]:
        """Groups of rows of like length, and their positions, so that one long path does not lengthen a whole batch.

        A model that reads fixed columns gets every path at `full_length`.
        """
        if self.reads_fixed_columns or inputs.paths.equally_long:
            rows = inputs.rows(full_length if self.reads_fixed_columns else None)
            return [rows], [torch.arange(len(rows), device="cpu")]
        chunks = inputs.paths.chunks()
        return list(inputs.row_groups(chunks)), chunks.positions


class OwnBatches(Batches):
    """The model's own training set, shuffled afresh for each pass."""

    size: int

    def __init__(self, model: VariationalPathGP, size: int, seed: int) -> None:
        super().__init__(model)
        if self.has_fixed_noise and model.likelihood.noise.shape != model.train_targets.shape:
            raise ValueError(
                f"Fixed noise needs one variance for each of the model's {self.count()} paths, "
                f"got shape {tuple(model.likelihood.noise.shape)}."
            )
        self.size = size
        self.seed = seed
        self.projections = Projections(model)  # for the part of a fit after the kernel's last change

    def count(self) -> int:
        return len(self.model.train_targets)

    def _shares(self, epoch: int, skip: int) -> Iterator[Minibatch | None]:
        permutation = np.random.default_rng([self.seed, epoch]).permutation(self.count())
        # Each upload makes the host wait for a card, so all of an epoch's positions go at once.
        # Paths that are padded batch by batch need them on the host, where their lengths are.
        rows = self._training_rows
        shuffled = torch.from_numpy(permutation).to("cpu" if rows is None else rows.device)
        steps = shuffled.tensor_split(math.ceil(self.count() / self.size))
        for step in steps[skip:]:
            positions = step[own_rank() :: count_processes()]
            yield self.training_paths_at(positions) if len(positions) else None


class StreamedBatches(Batches):
    """The user's iterable of batches, which holds this process's share of the data."""

    def __init__(self, model: VariationalPathGP, source: Iterable[BatchLike]) -> None:
        super().__init__(model)
        if self.has_fixed_noise:
            raise ValueError("Fixed noise belongs to the model's own paths, so leave out batches=.")
        self.source = source
        self.size = getattr(source, "batch_size", None)
        self.generator = source.generator if isinstance(source, DataLoader) else None
        self.is_single_use = isinstance(source, Iterator)
        self._order = _ClassOrder(len(model.classes or ()))

    def count(self) -> int | None:
        source = self.source
        if isinstance(source, DataLoader) and source.batch_size and not isinstance(source.dataset, IterableDataset):
            return self._total(len(source.sampler))  # type: ignore[arg-type]
        if isinstance(source, Sequence):
            each_targets = [targets for _, targets, _, _ in map(_parts, source)]
            return self._total(sum(map(len, each_targets)))
        return None

    def _shares(self, epoch: int, skip: int) -> Iterator[Minibatch | None]:
        sampler: Any = getattr(self.source, "sampler", None)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        has_cpu_generator = self.generator is None or self.generator.device.type == "cpu"
        shuffles_on_cpu = isinstance(self.source, DataLoader) and has_cpu_generator
        batches = enumerate(_read_on_cpu(self.source) if shuffles_on_cpu else self.source)
        for number, batch in islice(batches, skip, None):
            try:
                share = None if batch is None else self._read(batch)
            except ValueError as error:
                error.add_note(f"That is in batch {number} of the stream, counted from 0.")
                raise
            yield share

    def _read(self, batch: BatchLike) -> Minibatch:
        model = self.model
        paths, targets, times, covariates = _parts(batch)
        inputs = model._read(paths, times, covariates)
        values = self._read_targets(targets, inputs)
        on_device = inputs.map(lambda numbers: numbers.detach().to(model.target_scale))
        row_groups, within = self._padded(on_device, on_device.paths.longest)
        return Minibatch(row_groups, values if len(within) == 1 else values[torch.cat(within)])

    def _read_targets(self, targets: Any, inputs: Inputs) -> Tensor:
        model = self.model
        if model.classes is not None:
            positions = class_positions(read_labels(targets, len(inputs), inputs.ids), model.classes)
            self._order.check(positions)
            return torch.from_numpy(positions).to(model.train_targets)
        allow_missing = model.output_covariance is not None
        found = read_targets(targets, len(inputs), inputs.ids, names=model.target_names, allow_missing=allow_missing)
        values = without_lone_output_axis(found.values).detach().to(model.train_targets)
        if values.shape[1:] != model.train_targets.shape[1:]:
            raise ValueError(
                f"The model has {model.num_outputs} outputs, but a batch's targets have shape {tuple(values.shape)}."
            )
        check_support(model.likelihood, values)
        return values


class _ClassOrder:
    """Refuses a stream whose mix of classes changes much. The posterior remembers only its last steps."""

    def __init__(self, classes: int) -> None:
        self._earlier = np.zeros(classes)
        self._earlier_batches = 0
        self._recent: list[np.ndarray] = []  # the counts of the classes in each batch since those

    def check(self, labels: np.ndarray) -> None:
        """Take in one batch's class positions."""
        self._recent.append(np.bincount(labels, minlength=len(self._earlier)))
        if len(self._recent) < min(self._earlier_batches, REMEMBERED_BATCHES):
            return
        if self._earlier.any() and self._has_changed():
            raise ValueError(
                "The stream seems to be sorted by class: its latest batches hold other classes than those before, "
                "which the model would forget. Shuffle it."
            )
        self._earlier += sum(self._recent)
        self._earlier_batches += len(self._recent)
        self._recent = []

    def _has_changed(self) -> bool:
        counts = np.stack([self._earlier, sum(self._recent)])
        counts = counts[:, counts.any(0)]
        # As if there had been no more paths before than lately, so that the late end of a long stream counts too.
        counts[0] *= min(1, counts[1].sum() / counts[0].sum())
        test = chi2_contingency(counts, correction=False)
        return bool(test.pvalue < FALSE_ALARMS and test.statistic - test.dof > MOST_ASSOCIATION * counts.sum())


def make_batches(model: VariationalPathGP, source: Iterable[BatchLike] | None, size: int, seed: int) -> Batches:
    """The user's batches or, if `source` is None, batches of `size` of the model's own paths."""
    size = check_integer("batch_size", size, least=1)
    return OwnBatches(model, size, seed) if source is None else StreamedBatches(model, source)


def _read_on_cpu(loader: Iterable[BatchLike]) -> Iterator[BatchLike]:
    """A DataLoader shuffles on Torch's default device, which fails unless its generator is there too."""
    batches = cpu_by_default(iter)(loader)
    read_next = cpu_by_default(next)
    with suppress(StopIteration):
        while True:
            yield read_next(batches)


def _parts(batch: BatchLike) -> list[Any]:
    """A batch's paths, targets, times and covariates, the last two of which may be None."""
    is_sequence = isinstance(batch, tuple | list)
    if not is_sequence or len(batch) not in (2, 3, 4):
        found = f"{len(batch)} items" if is_sequence else f"a {type(batch).__name__}"
        raise ValueError(
            "Each batch must be (paths, targets), (paths, targets, times) or (paths, targets, times or None, "
            f"covariates), got {found}."
        )
    return [*batch, None, None][:4]
