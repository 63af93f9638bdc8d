"""Up to version 2, an estimator's file held its static kernel as a description, and not as a recipe."""

from itertools import count
from typing import Any


def with_recipe(description: dict[str, Any]) -> dict[str, Any]:
    """What `recipes.store_kernel` gives, from a kernel's "name", "children", "options" and "values"."""
    numbers = count()

    def recipe_of(node: dict[str, Any]) -> dict[str, Any]:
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
