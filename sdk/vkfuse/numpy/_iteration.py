"""`nditer`, which goes through the elements in Python, and so works on copies on the host."""

from typing import Any

import numpy as np

from vkfuse._core.trees import mapped_in_sequences
from vkfuse._numpy.host import Copies


class nditer:
    """`numpy.nditer`. What is written through it reaches our arrays when it is closed, dropped or at its end."""

    __module__ = "vkfuse.numpy"
    _iterator: Any
    _copies: Copies

    def __init__(self, op: Any, *args: Any, **kwargs: Any) -> None:
        copies = Copies("numpy.nditer", widens=False, takes_masks=True)
        vars(self).update(_copies=copies, _iterator=np.nditer(mapped_in_sequences(copies.to_host, op), *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_iterator"), name)
        if name == "finished" and found:
            self._copies.write_back()
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._iterator, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._iterator[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._iterator[key] = value

    def __len__(self) -> int:
        return len(self._iterator)

    def __iter__(self) -> "nditer":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._iterator)
        except StopIteration:
            self._copies.write_back()
            raise

    def __enter__(self) -> "nditer":
        return self

    def close(self, *_: object) -> None:
        if "_iterator" in vars(self):
            self._iterator.close()
            self._copies.write_back()

    __exit__ = __del__ = close
