import os
import subprocess
import sys

import numpy as np
import pytest
from support.daemons import PATIENCE_S, run_python, wait_until
from support.oracle import equal

import vkfuse as vf

VALUES = np.arange(60_000, dtype=np.float32).reshape(200, 300)


@pytest.fixture(autouse=True)
def _nothing_stays_published(provider):
    yield
    for name in vf.published():
        vf.unpublish(name)


def test_one_copy_outlives_its_creator_and_serves_any_number_of_readers(empty_daemon):
    publish = "import vkfuse as vf; vf.publish('m', vf.arange(60_000, dtype=vf.float32).reshape(200, 300))"
    run_python(publish, empty_daemon.environment)
    before, readers = vf.stats(), [vf.lookup("m") for _ in range(20)]
    assert all(equal(x[n], VALUES[n]) for n, x in enumerate(readers[:2]))
    after = vf.stats()
    assert (after["published"], after["published_bytes"]) == (1, VALUES.nbytes)
    assert after["uploaded_bytes"] == before["uploaded_bytes"] and after["resident_bytes"] == VALUES.nbytes


def test_what_was_looked_up_survives_replacement_and_unpublish_and_then_goes(empty_daemon):
    vf.publish("m", VALUES)
    old = vf.lookup("m")
    vf.publish("m", old.T + 1)
    new = vf.lookup("m")
    vf.unpublish("m")
    assert equal(old, VALUES) and equal(new, VALUES.T + 1)
    for call in (vf.lookup, vf.unpublish):
        with pytest.raises(KeyError) as caught:
            call("m")
        assert caught.value.args == ("m",)
    del old, new, caught
    assert (vf.published(), vf.stats()["resident_bytes"]) == ([], 0)


def test_a_write_reaches_neither_the_name_nor_other_readers():
    vf.publish("m", x := vf.asarray(VALUES))
    found = vf.lookup("m")
    x[0], found[1] = -1, -2
    assert equal(vf.lookup("m"), VALUES) and found[:2, 0].tolist() == [0, -2]


@pytest.mark.providers("vulkan")
def test_readers_see_one_whole_value_or_another_while_a_name_is_replaced():
    script = "import vkfuse as vf\nfor n in range(1, 60): vf.publish('m', vf.full(50_000 + n % 2, n))"
    vf.publish("m", vf.full(50_000, 0))
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ) as writer:

        def is_last():
            (value,) = np.unique(found := vf.lookup("m").numpy())
            assert found.size == 50_000 + value % 2
            return value == 59

        wait_until(is_last, "the last value has come")
        assert writer.wait(PATIENCE_S) == 0


def test_an_array_that_failed_is_not_published():
    vf.publish("m", VALUES)
    with pytest.raises(ValueError, match="negative"):
        vf.publish("m", 2 ** vf.asarray([1, -1]))
    assert equal(vf.lookup("m"), VALUES)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(
    ("name", "error"), [("é" * 513, ValueError), ("\udc80", ValueError), (b"m", TypeError), (None, TypeError)]
)
def test_what_is_not_a_name_is_refused(name, error):
    for call in (vf.lookup, vf.unpublish, lambda name: vf.publish(name, VALUES)):
        with pytest.raises(error):
            call(name)


@pytest.mark.providers("cpu")
def test_the_daemon_checks_names_and_shapes_itself(peer):
    peer.ask(["upload", 0, ["uint8", 4], 0, b"1234"])
    for name, array_id, dtype, shape in [
        ("m", 0, "uint8", [5]), ("m", 0, "int8", [4]), ("m", None, "uint8", [4]), ("m", 0, "uint8", [0]),
        ("m" * 1025, 0, "uint8", [4]), ("m", 1, "uint8", [4]), ("m", None, "uint8", [0, 1 << 62, 1 << 62]),
    ]:  # fmt: skip
        _, failure = peer.ask(["publish", name, [["array", dtype, shape]], [array_id], True, False])
        assert failure[0] in ("ProtocolError", "ValueError")
    assert vf.published() == []
