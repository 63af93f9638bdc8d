"""Rows that can be joined to rows of another width, as BoTorch joins candidates to the training rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpsig.models.inputs.row_format import RowFormat


class JoinableRows(Tensor):
    """A tensor in all but one way: `torch.cat` pads the narrower rows, where it would have refused them."""

    row_format: RowFormat

    @classmethod
    def of(cls, rows: Tensor, row_format: RowFormat) -> JoinableRows:
        joinable = rows if isinstance(rows, cls) else rows.as_subclass(cls)
        joinable.row_format = row_format
        return joinable  # type: ignore[return-value]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Iterable[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = args[0] if args and isinstance(args[0], list | tuple) else args[:1]
        source = next((each for each in given if hasattr(each, "row_format")), None)
        if func is torch.cat and source is not None:
            axis = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
            if axis % source.ndim != source.ndim - 1:
                args = (source.row_format.of_one_width([plain(each) for each in given]), *args[1:])
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]

        def passed_on(value: Any) -> Any:
            return cls.of(value, source.row_format) if isinstance(value, cls) and source is not None else value

        return tuple(map(passed_on, result)) if type(result) is tuple else passed_on(result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)  # so that a file of them loads without running code

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(plain(self))


def plain(value: Any) -> Any:
    """An ordinary tensor in place of `JoinableRows`. Anything else is left as it is."""
    return value.as_subclass(Tensor) if isinstance(value, JoinableRows) else value
