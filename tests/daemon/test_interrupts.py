"""Ctrl-C may strike between any two lines of the client, and leaves it usable."""

import gc
import itertools
import sys

import numpy as np
import pytest
from support.daemons import wait_until

import vkfuse as vf


def interrupted(call, at_line):
    """Runs `call` with a KeyboardInterrupt before that line of the client. Returns whether it came that far."""
    lines = itertools.count()

    def trace(frame, event, _):
        # An interrupt in a destructor is swallowed by Python, and one on a `with` line would skip a lock's release.
        name = frame.f_globals["__name__"]
        if not name.startswith("vkfuse._client") or frame.f_code.co_name in ("__del__", "__init__", "read", "upload"):
            return None
        if event == "line" and next(lines) == at_line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("size", [100, 100_000])
def test_an_interrupt_at_each_line_of_an_upload_a_run_and_a_read(start_daemon, size):
    start_daemon()
    large = vf.asarray(np.arange(9 << 20, dtype=np.int32))
    for line in itertools.count():
        values = np.arange(size + line, dtype=np.float32)  # a new plan each time
        x = vf.asarray(values)
        y = x * 2
        was_interrupted = interrupted(lambda y=y, values=values: (vf.asarray(values), y.numpy()), line)
        if line % 8 == 0:  # needs the whole ring, so every receipt has to arrive
            assert large.numpy()[-1] == large.size - 1
        np.testing.assert_array_equal(y.numpy(), values * 2)
        np.testing.assert_array_equal((x * 2).numpy(), values * 2)
        if not was_interrupted:
            break
    assert line > 50
    del x, y
    gc.collect()
    wait_until(lambda: vf.stats()["arrays"] == 1, "all but one array are released")
