"""Earlier versions of the format of a whole variational model."""

from collections.abc import Callable
from typing import Any


def _add_groups(content: dict[str, Any]) -> dict[str, Any]:
    """A model of version 1 could not be given any."""
    return content | {"data": content["data"] | {"groups": None}}


STEPS: list[Callable[[dict[str, Any]], dict[str, Any]]] = [_add_groups]
