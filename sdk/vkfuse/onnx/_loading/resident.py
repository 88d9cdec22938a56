"""One copy of a model's weights in the daemon, for all processes of a user, under a name made of their digest."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse.onnx._errors import InvalidModel
from vkfuse.onnx._loading.tensors import Weight
from vkfuse_plan.errors import NotPublished
from vkfuse_plan.wire.messages import MODEL_PREFIX

# After this long the process that is uploading may be stuck, and a second copy is better than none.
_MAX_WAIT_S = 300


def _digest(values: NDArray[Any]) -> bytes:
    return hashlib.sha256(values.reshape(-1).view(np.uint8).data).digest()


@contextlib.contextmanager
def _one_at_a_time(digest: str) -> Iterator[None]:
    """Without a folder for the lock, workers that start together each upload."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            # By two digits, so that the files stay few.
            stack.enter_context(filelock.FileLock(session.settings.cache_dir / f"model-{digest[:2]}.lock", _MAX_WAIT_S))
        yield


def _found(name: str) -> list[vf.Array] | None:
    try:
        (arrays,) = vf.lookup(name).values()
    except NotPublished:
        return None
    return list(arrays.values())


def _uploaded(weight: Weight, digest: bytes, label: str) -> vf.Array:
    if _digest(values := weight.read()) != digest:
        raise InvalidModel(f"the external data of {label} changed while it was being read")
    return vf.asarray(values)


def share(
    weights: Sequence[Weight], prepare: Callable[[list[vf.Array]], list[Any]], recipe: bytes, label: str
) -> tuple[list[vf.Array], str]:
    """What `prepare` makes of the weights, and its digest. `recipe` has all else that this depends on.

    External data is read one tensor at a time.
    """
    digests = [_digest(each.read()) for each in weights]
    digest = hashlib.sha256(b"".join([hashlib.sha256(recipe).digest(), *digests])).hexdigest()
    name = MODEL_PREFIX + digest
    if (arrays := _found(name) if weights else []) is None:
        with _one_at_a_time(digest):
            if (arrays := _found(name)) is None:
                arrays = prepare(
                    [_uploaded(weight, each, label) for weight, each in zip(weights, digests, strict=True)]
                )
                vf.publish(name, {label: dict(enumerate(arrays))})
                # As later processes get them: without the views and the memory order that `prepare` has left.
                arrays = _found(name) or arrays
    return arrays, digest
