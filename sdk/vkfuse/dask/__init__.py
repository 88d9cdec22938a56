"""vkfuse arrays as Dask's chunks, and a daemon for each worker of a cluster. Importing this tells Dask about them."""

try:
    import distributed  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"vkfuse.dask needs {error.name}: pip install 'vkfuse[dask]'", name=error.name) from None

from vkfuse.dask import _dispatch, _shards
from vkfuse.dask._files import load
from vkfuse.dask._moments import cov, mean_and_cov
from vkfuse.dask._plugin import Daemons

__all__ = ["Daemons", "cov", "load", "mean_and_cov"]

_dispatch.register()
_shards.register()
