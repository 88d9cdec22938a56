"""Threads that wait for a daemon which has the plugin of `gates.py`."""

import contextlib
import os
import threading
from concurrent.futures import Future

from support.daemons import PATIENCE_S, ROOT, wait_until, with_plugins
from vkfuse._client.session import session


def with_gates(folder):
    return with_plugins(folder, ROOT / "tests", gates="support.gates")


class Waiter(Future):
    """A call on a thread of its own, which cannot keep a failed test from ending."""

    def __init__(self, call, *arguments):
        super().__init__()
        self.thread = threading.Thread(target=self._run, args=(call, arguments), daemon=True)
        self.thread.start()

    def _run(self, call, arguments):
        try:
            self.set_result(call(*arguments))
        except BaseException as error:  # noqa: BLE001
            self.set_exception(error)

    def result(self, timeout=PATIENCE_S):
        return super().result(timeout)


def unanswered():
    """How many replies this process has asked for and not yet taken in."""
    return len(session._connection.replies.expected) if session._connection else 0


def wait_for_unanswered(count):
    wait_until(lambda: unanswered() >= count, f"{count} replies are awaited")


def descriptors(pid="self"):
    """Without a daemon's copy of its code, which its supervisor hands over some time after the start."""
    targets = []
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/{pid}/fd/{name}"))
    return sum("vkfuse-code" not in each for each in targets)
