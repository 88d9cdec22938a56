"""Work that `jit` neither records nor follows, since it is done only once and no result depends on when."""

from collections.abc import Callable
from typing import Any, TypeVar

from vkfuse._core.tracing import tracing

T = TypeVar("T")


def untraced(work: Callable[..., T], *args: Any) -> T:
    token = tracing.set(None)
    try:
        return work(*args)
    finally:
        tracing.reset(token)
