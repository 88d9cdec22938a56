"""A whole client in plain Python, with neither vkfuse nor NumPy: a start for one in another language.

    pip install pyzmq msgpack
    vkfuse serve &
    python examples/plain_client.py [RUNTIME_DIR]

It uploads an array, and has the daemon compute `sum(x * scalar + 1)` for two scalars. docs/protocol.md describes the
messages. Each is a msgpack array of its record's fields, and fields at the end that have defaults may be left out.
"""

import argparse
import contextlib
import fcntl
import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import Any

import msgpack
import zmq

PROTOCOL_VERSION = 5
PLAN_VERSION = 3
# Some builds of Python do not have these in fcntl.
F_ADD_SEALS, F_SEAL_SHRINK = 1033, 2


class DaemonError(Exception):
    """The daemon has answered with a failure, or has gone."""


def check(failure: list[Any] | None) -> None:
    if failure is not None:
        kind, message, *_ = failure
        raise DaemonError(f"{kind}: {message}")


def greet(link: socket.socket) -> tuple[bytes, int]:
    """This client's token, and a descriptor of the file of the daemon's ZeroMQ socket."""
    # Every client brings shared memory. Arrays of up to 16 KiB travel in messages, so here it is never used.
    with open(os.memfd_create("segment", os.MFD_ALLOW_SEALING), "wb") as segment:
        segment.truncate(4096)
        fcntl.fcntl(segment, F_ADD_SEALS, F_SEAL_SHRINK)
        socket.send_fds(link, [msgpack.packb(["hello", PROTOCOL_VERSION, "auto"])], [segment.fileno()])
    welcome, descriptors, _, _ = socket.recv_fds(link, 1 << 16, 1)
    if not welcome:
        raise DaemonError("the daemon closed the link")
    token, _memory_limit, _settings, failure, *_ = msgpack.unpackb(welcome)
    check(failure)
    return token, descriptors[0]


class Client:
    def __init__(self, link: socket.socket, requests: "zmq.Socket[bytes]") -> None:
        self._requests = requests
        self._serial = 0
        # ZeroMQ does not tell when the daemon has gone, but the link does.
        self._poller = zmq.Poller()
        self._poller.register(requests, zmq.POLLIN)
        self._poller.register(link, zmq.POLLIN)

    def ask(self, *commands: list[Any]) -> Any:
        """Has the daemon run the commands in order, and gives the answer to the last."""
        self._serial += 1
        wants_reply = True
        self._requests.send(msgpack.packb([self._serial, commands, wants_reply]))
        if self._requests not in dict(self._poller.poll()):
            raise DaemonError("the daemon has gone")
        _serial, answer, failure, *_ = msgpack.unpackb(self._requests.recv())
        check(failure)
        return answer


@contextlib.contextmanager
def connect(runtime_dir: str) -> Iterator[Client]:
    """The daemon keeps this client's arrays for as long as the link is open."""
    with contextlib.ExitStack() as stack:
        # A socket's address has at most 107 bytes, so both are named through descriptors.
        stack.callback(os.close, folder := os.open(runtime_dir, os.O_PATH | os.O_DIRECTORY))
        link = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        link.connect(f"/proc/self/fd/{folder}/link.sock")
        token, requests_file = greet(link)
        stack.callback(os.close, requests_file)
        requests = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
        requests.routing_id, requests.linger = token, 0
        requests.connect(f"ipc:///proc/self/fd/{requests_file}")
        yield Client(link, requests)


def sum_plan(length: int) -> bytes:
    """`sum(x * scalar + 1)`, from slot 0 to slot 1."""
    # A step names earlier steps by their places in its list.
    steps = [
        ["load", "float32", 0, 0, [1]],  # the call's input 0, from offset 0, with a stride of 1
        ["scalar", "float32", 0],
        ["apply", "float32", "multiply", [0, 1]],
        ["constant", "float32", struct.pack("<f", 1)],
        ["apply", "float32", "add", [2, 3]],
    ]
    # An expression is its steps, and the places of those that it gives.
    body, epilogue = [steps, [4]], [[["result", "float32", 0]], [0]]
    shape, axes, reduces = [length], [0], [["sum"]]
    group = ["reduction", shape, axes, body, reduces, epilogue]
    call = [group, [0], [1], [0]]  # the slots that it reads, those that it writes, and its scalars
    slots, input_count, scalars = [["float32", length], ["float32", 1]], 1, ["float32"]
    return bytes(msgpack.packb([PLAN_VERSION, slots, input_count, scalars, [call]]))


def print_sums(client: Client, values: list[float], scalars: list[float]) -> None:
    plan_id, x, total = 0, 0, 1  # a client chooses its own ids
    data = struct.pack(f"<{len(values)}f", *values)
    client.ask(["upload", x, ["float32", len(values)], 0, data], ["define", plan_id, sum_plan(len(values))])
    for scalar in scalars:
        run = ["run", plan_id, [x], [struct.pack("<f", scalar)], [[1, total]]]  # it keeps slot 1 as `total`
        (answer,) = struct.unpack("<f", client.ask(run, ["read", total, 0, 4]))
        print(f"sum(x * {scalar:g} + 1) = {answer:g}")
        client.ask(["release", [total]])
    client.ask(["release", [x]], ["forget", plan_id])


def default_runtime_dir() -> str:
    base = os.environ.get("XDG_RUNTIME_DIR")
    return os.environ.get("VKFUSE_RUNTIME_DIR") or (f"{base}/vkfuse" if base else f"/tmp/vkfuse-{os.geteuid()}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Has a running daemon compute sum(x * scalar + 1).")
    parser.add_argument("runtime_dir", nargs="?", default=default_runtime_dir())
    parser.add_argument("--length", type=int, default=100, help="x is 0, 1, 2 and so on. Up to 4,096 fit a message.")
    options = parser.parse_args()
    try:
        with connect(options.runtime_dir) as client:
            print_sums(client, list(range(options.length)), [2, -0.5])
    except (FileNotFoundError, ConnectionRefusedError):
        sys.exit(f"no daemon runs in {options.runtime_dir}: start one with `vkfuse serve`")
    except DaemonError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
