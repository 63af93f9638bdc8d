"""Earlier versions of the estimator format."""

from itertools import count
from typing import Any, TypeAlias

import numpy as np
import torch

Content: TypeAlias = dict[str, Any]


def from_version_1(content: Content) -> Content:
    """What is kept of version 1 is all that a new fit needs."""
    options = content["options"]
    description = options["static_kernel"]
    if isinstance(description, dict) and len(description["values"]) < _count_parameters(description):
        # One kernel served in several terms, and the file does not say in which. The user has to pass it again.
        options = options | {"static_kernel": "custom"}
    fitted = content["fitted"]
    schema = _schema(content["reader"], content["longest"])
    return {
        "options": options,
        "reader": {"schema": schema, "static": [], "covariates": None},
        "labels": _labels(content["outputs"]),
        "data": _data(fitted, content["reader"], content["outputs"]),
        "only_inducing": not fitted["exact"],
        "seed": 0 if options["random_state"] is None else None,  # so that it loads alike every time
    }


def _count_parameters(description: Content) -> int:
    """Those of a described static kernel, if no two of its terms share any."""
    if not description["children"]:
        return len(description["values"])
    own = 1 if description["name"] == "scale" else 0
    return own + sum(map(_count_parameters, description["children"]))


def _schema(reader: Content, longest: int) -> Content:
    timed = reader["step"] is not None
    time_channels = 1 if timed else 0
    return {
        "channels": len(reader["scale"]) + time_channels,
        "longest": longest,
        "column_names": reader["columns"],
        "step_names": None,
        "dated": reader.get("dated", False) if timed else None,  # the earliest files do not say
        "time_channel": reader["time_channel"],
        "channels_first": reader["channels_first"],
        "packed": False,
    }


def _data(fitted: Content, reader: Content, outputs: Content) -> Content:
    """The training paths and their targets, back in their own units."""
    padded = fitted["series"]["values"]
    lengths = fitted["series"]["lengths"]
    steps = torch.arange(padded.shape[1]).expand(len(lengths), -1)
    is_own_point = steps < lengths[:, None]
    # The series lacked the channels that never varied.
    varied = reader["scale"] > 0
    points = reader["centre"].repeat(int(lengths.sum()), 1)
    if varied.any():
        points[:, varied] += padded[is_own_point] * reader["scale"][varied]
    timed = reader["step"] is not None
    if timed:
        points = torch.cat([reader["step"] * steps[is_own_point, None].double(), points], dim=1)
    columns = fitted["columns"]
    return {
        "points": points,
        "lengths": lengths,
        "timed": timed,
        "targets": columns.argmax(1) if "classes" in outputs else outputs["centre"] + outputs["scale"] * columns,
        "weights": columns.new_ones(len(lengths)),
        "covariates": columns.new_zeros(len(lengths), 0),
        "groups": None,
    }


def _labels(outputs: Content) -> Content:
    """Classes were a list, with dates as whole ticks, and the name of a dtype."""
    if "classes" not in outputs:
        return {"shape": tuple(outputs["centre"].shape), "names": None}
    name = outputs["classes"]["dtype"]
    # NumPy does not read back the name that it gives to text of varying width.
    dtype = np.dtypes.StringDType() if name.startswith(("StringDType", "|T")) else name
    classes = np.fromiter(outputs["classes"]["values"], dtype=object).astype(dtype)
    return {"classes": classes, "is_learned": torch.ones(len(classes), dtype=torch.bool)}


def from_version_2(content: Content) -> Content:
    """Up to version 2 the estimators had a kernel of their own. They are fitted again, and say so."""
    options = content["options"]
    if isinstance(options["static_kernel"], dict):
        options = options | {"static_kernel": with_recipe(options["static_kernel"])}
    paths = len(content["data"]["lengths"])
    if content.get("only_inducing", False):
        held = f"the {paths:,} inducing paths that it holds. It held no others, so fit it to all your paths if you can"
    else:
        held = f"its {paths:,} training paths. Save it again to spare that work"
    notice = (
        "was written by a gpsig that computed other views, and will now predict somewhat differently. "
        f"It is being fitted again to {held}."
    )
    kept = {name: content[name] for name in ("reader", "labels", "data", "seed")}
    return kept | {"options": options, "learned": None, "notice": notice}


def with_recipe(description: Content) -> Content:
    """What `recipes.store_kernel` gives, from a kernel's "name", "children", "options" and "values"."""
    numbers = count()

    def recipe_of(node: Content) -> Content:
        children = [recipe_of(child) for child in node["children"]]
        is_scale = node["name"] == "scale"
        return {
            "number": next(numbers),
            "name": node["name"],
            "members": [] if is_scale else children,
            "keywords": {"base_kernel": children[0]} if is_scale else node["options"],
            "attributes": {"active_dims": None} if children else {},
        }

    return {"recipe": recipe_of(description), "values": description["values"]}
