"""The daemon's log, on standard error."""

import logging
import os
import sys

_PRIORITIES = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6}
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


class _Formatter(logging.Formatter):
    """Further lines are indented and control characters spelt out, so a client's text cannot pass for an entry."""

    def __init__(self, *, is_journal: bool) -> None:
        super().__init__("%(message)s" if is_journal else "%(asctime)s %(levelname)s %(message)s")
        self._is_journal = is_journal

    def format(self, record: logging.LogRecord) -> str:
        # The journal keeps the time itself, and takes each line's priority from its start.
        prefix = f"<{_PRIORITIES.get(record.levelno, 7)}>" if self._is_journal else ""
        return prefix + super().format(record).translate(_ESCAPES).replace("\n", f"\n{prefix}  ")


def set_up() -> None:
    stream = os.fstat(sys.stderr.fileno())
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(is_journal=os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("vkfuse").setLevel(logging.INFO)


def move_to(fd: int) -> None:
    """For a daemon whose standard output and error are one file."""
    for stream in (1, 2):
        os.dup2(fd, stream)
