"""Earlier versions of the format of a whole model."""

from collections.abc import Callable
from typing import Any

from gpsig.storage.migrations.state import LONE_SIGNATURE


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """In version 1, the default kernel was one signature kernel on every point, and every gap was filled."""
    return content | {
        "options": content["options"] | LONE_SIGNATURE,
        "format": content["format"] | {"keeps_gaps": False},
    }


STEPS: list[Callable[[dict[str, Any]], dict[str, Any]]] = [_from_version_1]
