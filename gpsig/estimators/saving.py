"""An estimator's options in its stored format, and back. A change to any key needs a migration."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, TypeAlias

from gpsig.kernels.lifts import StaticKernel
from gpsig.storage.recipes import restore_kernel, store_kernel

Stored: TypeAlias = dict[str, Any]

CUSTOM = "custom"  # in place of a static kernel that is the user's own code


def store_options(options: dict[str, Any]) -> Stored:
    """The constructor's options, less the device, which `load` chooses, and any generator, which has been used."""
    stored = {name: value for name, value in options.items() if name != "device"}
    if options["static_kernel"] is not None:
        stored["static_kernel"] = store_kernel(options["static_kernel"]) or CUSTOM
    if not isinstance(options["random_state"], Integral):
        stored["random_state"] = None
    if not isinstance(options["views"], list | tuple | None):
        stored["views"] = [str(name) for name in options["views"]]
    if not isinstance(options["static_channels"], list | tuple | None):
        stored["static_channels"] = list(options["static_channels"])
    if isinstance(options.get("class_weight"), Mapping):
        stored["class_weight"] = list(options["class_weight"].items())  # a label may not be fit to be a stored key
    return stored


def restore_options(stored: Stored, static_kernel: StaticKernel | None) -> dict[str, Any]:
    """Undo `store_options`. `static_kernel` is used only in place of one that could not be stored."""
    if isinstance(stored.get("class_weight"), list):
        stored = stored | {"class_weight": dict(stored["class_weight"])}
    kernel = stored["static_kernel"]
    if kernel is None:
        return stored
    if kernel != CUSTOM:
        return stored | {"static_kernel": restore_kernel(kernel)}
    if static_kernel is None:
        raise ValueError(
            "This estimator's static kernel is one of your own, which the file does not hold. Pass static_kernel=."
        )
    return stored | {"static_kernel": static_kernel}
