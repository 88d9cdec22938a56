"""The wire changes only with the protocol's version, and any two versions can tell each other apart."""

import os
import subprocess

import msgpack
import pytest
from support import wire
from support.daemons import run_python

from vkfuse_plan.wire import greetings, messages


def test_the_wire_is_that_of_this_version():
    cure = "raise PROTOCOL_VERSION in vkfuse_plan/wire/greetings.py, and run `python tests/support/wire.py`"
    assert wire.described() == wire.RECORDED.read_text().splitlines(), cure


def test_what_no_version_may_change():
    refusal = greetings.Welcome(failure=messages.Failure("Error", "why"))
    sent = [greetings.Status(), greetings.Stop(), greetings.Welcome(stats={"pid": 1}), refusal]
    wanted = [["status"], ["stop"], [b"", None, {"pid": 1}, None], [b"", None, None, ["Error", "why", None]]]
    assert [msgpack.unpackb(messages.encode(each)) for each in sent] == wanted


@pytest.mark.parametrize(
    ("hello", "words"),
    [
        (["hello", 1, "auto", "auto"], "a newer version"),
        (["hello", 99, {"any": "fields"}, 1, 2, 3], "an older version"),
    ],
)
def test_a_hello_of_another_version(stranger, hello, words):
    token, (kind, message) = stranger.greet(msgpack.packb(hello))
    assert (token, kind, words in message) == (b"", "Error", True)


def test_a_libc_under_which_zeromq_knows_nothing_of_its_peers(start_daemon, tmp_path):
    """musl's getnameinfo refuses Unix sockets, and libzmq then gives a message no address and no descriptor."""
    source, library = b'extern "C" int getnameinfo() { return -6; }', tmp_path / "musl.so"
    subprocess.run(["g++", "-shared", "-fPIC", "-o", library, "-xc++", "-"], input=source, check=True)
    daemon = start_daemon(group=os.getegid(), further_variables={"LD_PRELOAD": str(library)})
    assert run_python("import vkfuse as vf; print(vf.ones(3).sum().item())", daemon.environment) == "3.0"
