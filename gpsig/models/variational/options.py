"""The options that only the variational model has."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InducingOptions:
    """How the inducing paths were started. The names are part of the stored format.

    Attributes:
        checksums: Those of the inducing paths that the user gave, or None if they started from the data.
        length: The option `inducing_length`.
    """

    checksums: list[float] | None
    length: int | None
