"""Starting another Python that runs the daemon's own code, and talking to it."""

import contextlib
import pickle
import select
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

# The daemon's `sys.path` may start with the copy of vkfuse that it keeps in memory.
_MAIN = "import sys; sys.path[:] = sys.argv[3:]; from {} import main; main(int(sys.argv[1]), sys.argv[2])"
_HEADER_NBYTES = 8
_PIECE_NBYTES = 4 << 20


class Channel:
    """One end of the socket between the daemon and a helper. `wait` is called while the other end is not ready."""

    def __init__(self, end: socket.socket, wait: Callable[[int], None] = lambda _: None) -> None:
        self._end = end
        self._wait = wait

    def _move(self, move: Callable[[memoryview], int], data: memoryview, event: int) -> None:
        while data:
            self._wait(event)
            with contextlib.suppress(BlockingIOError):
                if not (nbytes := move(data[:_PIECE_NBYTES])):
                    raise ConnectionResetError
                data = data[nbytes:]

    def write(self, data: memoryview) -> None:
        self._move(self._end.send, data, select.POLLOUT)

    def read_into(self, data: memoryview) -> None:
        self._move(self._end.recv_into, data, select.POLLIN)

    def send(self, message: object) -> None:
        """Both ends are the daemon's own code. Nothing that a client sends is unpickled."""
        raw = pickle.dumps(message)
        self.write(memoryview(len(raw).to_bytes(_HEADER_NBYTES) + raw))

    def receive(self) -> Any:
        self.read_into(header := memoryview(bytearray(_HEADER_NBYTES)))
        self.read_into(raw := memoryview(bytearray(int.from_bytes(header))))
        return pickle.loads(raw)


class HelperProcess:
    """Calls `main(fd, argument)` of `module`, where `fd` is the peer of the socket `end`. `options` are Popen's."""

    def __init__(self, module: str, argument: str, **options: Any) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [sys.executable, "-P", "-c", _MAIN.format(module), str(theirs.fileno()), argument, *sys.path]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], **options)
            self.end = socket.socket(fileno=ours.detach())

    def end_now(self) -> int:
        """Returns its status, once its memory is free."""
        self.process.kill()
        self.end.close()
        return self.process.wait()
