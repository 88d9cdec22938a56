"""What an operator refuses, where that takes more than its signature can say."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from vkfuse_plan.dtypes import DType

Operator = TypeVar("Operator", bound=Callable[..., Any])


class Typed(Protocol):
    """An array, or the type that the model gives an input. None is whatever that leaves open."""

    @property
    def dtype(self) -> DType | None: ...

    @property
    def shape(self) -> Sequence[object] | None: ...


# It takes the operator's arguments, and raises `Unsupported` with words that can follow the operator's name.
Limit: TypeAlias = Callable[..., None]


def limited(limit: Limit) -> Callable[[Operator], Operator]:
    """The limit is checked when the model is opened, and again on the arrays, which may tell more."""

    def decorate(operator: Operator) -> Operator:
        @functools.wraps(operator)
        def checked(*inputs: Any, **attributes: Any) -> Any:
            limit(*inputs, **attributes)
            return operator(*inputs, **attributes)

        vars(checked)["limit"] = limit
        return cast(Operator, checked)

    return decorate


def check_limit(operator: Callable[..., Any], inputs: Sequence[Typed], attributes: Mapping[str, Any]) -> None:
    if (limit := getattr(operator, "limit", None)) is not None:
        limit(*inputs, **attributes)
