"""The client's own thread, which gives dropped arrays back."""

import threading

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
