"""The client's own thread, which gives dropped arrays back."""

import threading

from support.daemons import wait_until

import vkfuse as vf
from vkfuse._client.session import session


def test_it_ends_quietly_if_its_work_finds_the_daemon_gone(start_daemon, monkeypatch):
    start_daemon()
    failures, before = [], set(threading.enumerate())
    monkeypatch.setattr(threading, "excepthook", failures.append)
    vf.sync()
    (thread,) = [each for each in threading.enumerate() if each not in before and each.name == "vkfuse"]
    session.when_idle(session.close)
    thread.join(30)
    assert not thread.is_alive() and not failures


def test_it_leaves_releases_to_a_process_that_keeps_calling(start_daemon, monkeypatch):
    daemon, x, pause = start_daemon(), vf.arange(4), session._pause
    vf.eval(x)

    def pause_with_a_call(lease):
        serial = pause(lease)
        if is_calling:
            with session.lock:
                assert float((x + 1).sum()) == 10
                serials.append(session.ready().serial)
        return serial

    is_calling, serials = True, []
    monkeypatch.setattr(session, "_pause", pause_with_a_call)
    wait_until(lambda: session.lease.rouse() or len(serials) >= 4, "it has paused a few times")
    is_calling = False
    assert serials[:4] == list(range(serials[0], serials[0] + 4))
    wait_until(lambda: daemon.status()["arrays"] == 1, "the last result has gone")
