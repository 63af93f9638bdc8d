"""The GP inside a fitted estimator."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from gpytorch.constraints import Positive
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ZeroMean
from torch import Tensor

from gpsig.data.padded import PaddedPaths
from gpsig.data.ragged import RaggedPaths
from gpsig.estimators.kernel import SumOfViews
from gpsig.models import ExactPathGP, VariationalPathGP
from gpsig.views.rows import Views
from gpsig.views.series import in_chunks


class Prediction(NamedTuple):
    """Predicted standardised outputs, on the CPU.

    Attributes:
        mean: `(n, outputs)`.
        variance: `(n, 1)`, that of a new observation. It is the same for every output.
    """

    mean: Tensor
    variance: Tensor


@dataclass(frozen=True)
class Fitted:
    """A GP on series.

    Attributes:
        views: Make the model's rows from series.
        series: Those that the model holds: all the training series, or the inducing ones.
        outputs: `(n, outputs)`, their standardised outputs.
        model: The GP on rows.
    """

    views: Views
    series: RaggedPaths
    outputs: Tensor
    model: ExactPathGP | VariationalPathGP

    @property
    def kernel(self) -> SumOfViews:
        return self.model.covar_module

    @property
    def noise(self) -> float:
        """The noise variance."""
        return self.model.likelihood.noise.item()

    def predict(self, series: RaggedPaths) -> Prediction:
        chunks = in_chunks(series)
        means, variances = zip(*map(self.predict_chunk, chunks), strict=True)
        return Prediction(chunks.join(means), chunks.join(variances))

    def predict_chunk(self, series: PaddedPaths) -> Prediction:
        """As `predict`, for one part of what `in_chunks` gives."""
        mean, variance = self.model.predict(self.views.rows_of_chunk(series), observation_noise=True)
        return Prediction(mean.cpu(), variance[:, :1].cpu())


def exact_model(rows: Tensor, outputs: Tensor, kernel: SumOfViews, noise: float) -> ExactPathGP:
    """A GP that is conditioned on these rows of views."""
    # Rows of views are not paths, among which the model could look for relatives.
    return ExactPathGP(rows, outputs, groups=range(len(rows)), **_model_options(kernel, noise))


def variational_model(rows: Tensor, outputs: Tensor, kernel: SumOfViews, noise: float) -> VariationalPathGP:
    """A GP with these rows of views as its inducing rows, whose posterior is still the prior."""
    return VariationalPathGP(rows, outputs, inducing=rows, learn_inducing=False, **_model_options(kernel, noise))


def _model_options(kernel: SumOfViews, noise: float) -> dict[str, Any]:
    likelihood = GaussianLikelihood(noise_constraint=Positive()).double()
    likelihood.noise = likelihood.noise.new_tensor(noise)  # GPyTorch would round a float to float32
    return {
        "channels": 1,  # only the kernel knows how a row is laid out
        "covar_module": kernel,
        "mean_module": ZeroMean(),
        "likelihood": likelihood,
        "standardize": False,
    }
