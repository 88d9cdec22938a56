"""A worker's results: Dask's own store for what is in the worker's memory, and a dict for what is in the daemon's."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, MutableMapping
from typing import Any

from dask.typing import Key

from vkfuse.dask._results import leaves_of, needs_daemon


class Store(MutableMapping[Key, object]):
    """Dask spills from `host` alone, so resident chunks neither count against its target nor go to disk for nothing."""

    def __init__(self, host: MutableMapping[Key, object]) -> None:
        self.host = host
        # The least recently used comes first.
        self.resident: OrderedDict[Key, object] = OrderedDict()
        for key in list(getattr(host, "fast", host)):
            self[key] = host[key]

    def __getattr__(self, name: str) -> Any:
        """Dask looks for `evict`, `spilled_total` and their like on whatever its store is."""
        return getattr(self.host, name)

    def __getitem__(self, key: Key) -> object:
        if key not in self.resident:
            return self.host[key]
        self.resident.move_to_end(key)
        return self.resident[key]

    def __setitem__(self, key: Key, value: object) -> None:
        if key in self:
            del self[key]
        (self.resident if any(map(needs_daemon, leaves_of(value))) else self.host)[key] = value

    def __delitem__(self, key: Key) -> None:
        del (self.resident if key in self.resident else self.host)[key]

    def __contains__(self, key: object) -> bool:
        return key in self.resident or key in self.host

    def __iter__(self) -> Iterator[Key]:
        return itertools.chain(list(self.resident), self.host)

    def __len__(self) -> int:
        return len(self.resident) + len(self.host)
