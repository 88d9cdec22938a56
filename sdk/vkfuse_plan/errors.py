"""The errors that vkfuse raises on its own account."""

import traceback


class Error(Exception):
    """Base of every vkfuse error."""


class DaemonLost(Error):
    """The daemon went away during a call, or could not be reached."""


class ArrayLost(Error):
    """The array lived only in a daemon that has gone."""


class ArrayDamaged(ArrayLost, KeyError):
    """A persisted array's files no longer hold what was written."""

    __str__ = Exception.__str__


class NotPublished(Error, KeyError):
    """No array has that name."""


class StorageError(Error, OSError):
    """The state directory could not be written or read."""


class OutOfMemory(MemoryError, Error):  # in the other order, tblib cannot carry it from a Dask worker to its client
    """A request needed more memory than its device has left."""


class LimitExceeded(Error):
    """A request went past one of the stated limits."""


class TracingError(Error, TypeError):
    """A function under `jit` did something that cannot be replayed."""


class ProtocolError(Error):
    """A message or a plan was malformed."""


class PluginError(Error):
    """A plugin is missing, or did not keep to the specification."""


def drop_frames(error: BaseException, heading: str) -> None:
    """Keeps the traceback only as a note. Its frames, even when cleared, would hold arrays for as long as `error`."""
    error.add_note(f"{heading}:\n" + "".join(traceback.format_tb(error.__traceback__)))
    error.__traceback__ = error.__context__ = error.__cause__ = None
