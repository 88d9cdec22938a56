"""The runtime directory is private. With a group, several users share a daemon and none sees another's arrays."""

import contextlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import msgpack
import numpy as np
import pytest
from support.daemons import COMMAND, PATIENCE_S, PROVIDERS, ROOT, variables, vkfuse, wait_until
from support.peer import HELLO, Peer

import vkfuse as vf
from vkfuse_settings import RuntimeDir, SettingsError, load_settings

GROUP, OWNER, MEMBER, OUTSIDER = 61000, 61001, 61002, 61003

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def as_user(uid, *groups):
    """A command's prefix. That user may read anything, since Python may be in root's home, but write only its own."""
    listed = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", listed, *reading]


def run_as(user, script, *arguments, **further):
    paths = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": paths} | further
    command = [*user, sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S)
    return (done.stdout + "".join(done.stderr.splitlines()[-1:])).strip()


def test_the_directory_and_sockets_are_made_private(start_daemon, tmp_path):
    (folder := tmp_path / "run").mkdir()
    folder.chmod(0o777)
    start_daemon(runtime_dir=folder)
    assert (mode(folder), {mode(each) for each in folder.iterdir()}) == (0o700, {0o600})


def test_a_folder_with_other_uses_keeps_its_mode_and_must_not_be_writable_by_others(tmp_path):
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(0o755)
    with contextlib.closing(RuntimeDir(tmp_path, to_serve=True)) as runtime:
        runtime.open_folder_to_users()
    assert mode(tmp_path) == 0o755
    tmp_path.chmod(0o1777)
    with pytest.raises(SettingsError, match="can be written by others"):
        RuntimeDir(tmp_path)
    assert mode(tmp_path) == 0o1777


@needs_root
def test_a_directory_of_someone_else_is_refused(tmp_path):
    theirs, link, ours = tmp_path / "theirs", tmp_path / "link", tmp_path / "ours"
    theirs.mkdir(0o755)
    ours.mkdir(0o700)
    link.symlink_to(ours)
    for path in (theirs, link):
        os.chown(path, OUTSIDER, OUTSIDER, follow_symlinks=False)
        for group in (None, GROUP):
            with pytest.raises(SettingsError, match=f"belongs to user {OUTSIDER}"):
                RuntimeDir(path, group)
    assert f"belongs to user {OUTSIDER}" in vkfuse("serve", "--runtime-dir", theirs).stderr
    assert not list(theirs.iterdir())


def test_a_client_of_a_group_looks_in_the_system_directory_and_starts_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("VKFUSE_GROUP", str(os.getegid()))
    monkeypatch.setenv("VKFUSE_AUTOSTART", "true")
    monkeypatch.setenv("VKFUSE_RUNTIME_DIR", str(tmp_path / "run"))
    with pytest.raises(vf.DaemonLost, match="start its service"):
        vf.sync()
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("VKFUSE_RUNTIME_DIR")
    assert (load_settings().runtime_dir, load_settings().autostart) == (Path("/run/vkfuse"), False)


@pytest.fixture
def shared(monkeypatch):
    """`shared(provider)` starts OWNER's daemon for GROUP, points this process at it, and returns its directory."""
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shutil.chown(home, OWNER)
        home.chmod(0o755)
        own = {name: home / name for name in ("runtime_dir", "state_dir", "cache_dir")}
        for name, value in variables(own | {"group": GROUP}).items():
            monkeypatch.setenv(name, value)

        def start(provider="cpu"):
            command = [*as_user(OWNER, GROUP), *COMMAND, "serve", "--provider", provider]
            environment = os.environ | {"HOME": str(home), "XDG_CACHE_HOME": str(home), "TMPDIR": str(home)}
            daemon = stack.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True))
            stack.callback(daemon.terminate)
            assert any("serving" in line for line in daemon.stderr)
            return own["runtime_dir"]

        yield start


_SUM = "import vkfuse as vf; print(vf.asarray([1, 2]).sum().item())"
_STOP = "import sys; from vkfuse_daemon.cli import main; sys.argv[1:] = ['stop']; main()"


@needs_root
def test_members_are_served_and_only_the_owner_stops_it(shared):
    folder = shared()
    second = subprocess.run([*as_user(OWNER), *COMMAND, "serve", "--group", "none"], capture_output=True, text=True)
    assert "already running" in second.stderr
    paths = folder, folder / "link.sock", folder / "requests.sock"
    assert [(mode(each), each.stat().st_gid) for each in paths] == [(0o750, GROUP), (0o660, GROUP), (0o660, GROUP)]
    assert run_as(as_user(MEMBER, *range(50000, 50300), GROUP), _SUM) == "3"
    assert "or set `group`" in run_as(as_user(MEMBER, GROUP), _SUM, VKFUSE_GROUP="none")
    assert f"join group {GROUP}" in run_as(as_user(OUTSIDER), _SUM)
    (folder / "link.sock").chmod(0o666)
    assert f"serves group {GROUP}, not user {OUTSIDER}" in run_as(as_user(OUTSIDER, GROUP + 9), _SUM)
    assert f"only root and user {OWNER}" in run_as(as_user(MEMBER, GROUP), _STOP)
    assert run_as(as_user(OWNER), _STOP).startswith("stopped daemon")


@needs_root
def test_a_private_daemon_refuses_another_user_who_reaches_its_socket(start_daemon):
    daemon = start_daemon()
    (daemon.runtime_dir / "link.sock").chmod(0o666)
    assert f"serves user 0, not user {MEMBER}" in run_as(as_user(MEMBER), _SUM, VKFUSE_GROUP=str(MEMBER))


_NEIGHBOUR = """
import os, sys
from pathlib import Path
from support.peer import HELLO, Peer
folder, group = Path(os.environ["VKFUSE_RUNTIME_DIR"]), int(os.environ["VKFUSE_GROUP"])
own, posing = Peer(folder, group), Peer(folder, group)
own.connect(own.greet(HELLO)[0])
print(own.ask(["read", 0, 0, 6])[1][1])
print(own.ask(["release", [0]], ["upload", 0, ["uint8", 6], 0, b"theirs"], ["read", 0, 0, 6])[0])
posing.connect(bytes.fromhex(sys.argv[1]))
print(posing.ask(["read", 0, 0, 6], ["release", [0]])[1][1])
own.close(), posing.close()
"""


@needs_root
def test_a_member_cannot_reach_the_arrays_of_another_even_with_its_token(shared):
    folder = shared()
    with contextlib.closing(Peer(folder, GROUP)) as first, contextlib.closing(Peer(folder, GROUP)) as heir:
        first.connect(first.greet(HELLO)[0])
        token, _ = heir.greet(HELLO)  # as before a fork: it holds arrays, and its place in ZeroMQ is still free
        assert first.ask(["upload", 0, ["uint8", 6], 0, b"secret"], ["bequeath", token]) == (None, None)
        said = run_as(as_user(MEMBER, GROUP), _NEIGHBOUR, token.hex()).splitlines()
        assert said == ["no array has id 0", "b'theirs'", "unknown client: this daemon has had no hello from it"]
        wait_until(lambda: first.ask(["stats"])[0]["clients"] == 2, "the neighbour has gone")
        heir.connect(token)
        assert first.ask(["read", 0, 0, 6]) == heir.ask(["read", 0, 0, 6]) == (b"secret", None)
        assert token not in msgpack.packb(first.ask(["stats"]))


_READER = """
import os, pytest, vkfuse as vf
from vkfuse._client.session import session
from vkfuse_plan.wire import messages
print(vf.published(), vf.published(owner="root"), [vf.lookup("open", owner=each).tolist() for each in ("root", 0, "0")])
for name in ("closed", "open"):
    pytest.raises(KeyError, vf.lookup, name)
    pytest.raises(KeyError, vf.unpublish, name)
pytest.raises(KeyError, vf.lookup, "closed", owner=0)
vf.publish("closed", [8], persist=True)
vf.publish("open", [9], public=True)
print(vf.lookup("closed", owner=os.getuid()).tolist(), vf.lookup("open").tolist())
report = session.ask(messages.Report(True))
print({each["pid"] for each in report["clients"]} | {span[0] for span in report["spans"]} == {os.getpid()})
"""


@needs_root
def test_a_name_is_private_to_its_user_unless_opened(shared):
    shared()
    vf.publish("closed", vf.asarray([1]) + 1, persist=True)
    vf.publish("open", [3], public=True)
    assert run_as(as_user(MEMBER, GROUP), _READER).splitlines() == ["[] ['open'] [[3], [3], [3]]", "[8] [9]", "True"]
    assert {name: vf.lookup(name).tolist() for name in vf.published()} == {"closed": [2], "open": [3]}
    assert vf.published(owner=MEMBER) == ["open"] and vf.lookup("open", owner=MEMBER).tolist() == [9]
    for owner, error in [("no such user", KeyError), (OUTSIDER, KeyError), (-1, ValueError), (True, TypeError)]:
        with pytest.raises(error):
            vf.lookup("open", owner=owner)


@needs_root
def test_a_name_stays_public_unless_the_call_says_otherwise(shared):
    def restart():
        assert run_as(as_user(OWNER), _STOP).startswith("stopped daemon")
        shared()

    def publish(arguments):
        assert run_as(as_user(MEMBER, GROUP), f"import vkfuse as vf; vf.publish('m', {arguments})") == ""

    state = shared().with_name("state_dir")
    publish("[0], public=True")
    publish("{'a': [1, 2]}, persist=True")
    vf.eval(view := vf.lookup("m", owner=MEMBER)["a"][1:])
    vf.publish("m", {"a": [3, 4]}, persist=True)
    restart()
    assert view.tolist() == [2]
    os.truncate(*state.glob(f"*/{MEMBER}/*.npy"), 5)
    restart()
    with pytest.raises(vf.ArrayDamaged):
        vf.lookup("m", owner=MEMBER)
    publish("[5]")
    assert vf.lookup("m", owner=MEMBER).tolist() == [5]
    publish("[6], public=False")
    publish("[7]")
    with pytest.raises(KeyError):
        vf.lookup("m", owner=MEMBER)


_SCAVENGER = """
import os, numpy as np, vkfuse as vf
from pathlib import Path
from support.peer import HELLO, Peer
seen = b""
for nbytes in (1, 13, 4099, 1 << 20):
    seen += vf.empty(nbytes, dtype=np.uint8).numpy().tobytes() + vf.asarray(np.ones(nbytes, np.uint8)).numpy().tobytes()
peer = Peer(Path(os.environ["VKFUSE_RUNTIME_DIR"]), int(os.environ["VKFUSE_GROUP"]))
peer.connect(peer.greet(HELLO)[0])
peer.ask(["upload", 0, ["uint8", 1 << 20], 0, bytes(16)], ["upload", 1, ["uint8", 13], 0, bytes(13)])
print(len(seen), sorted(set(seen)), [peer.ask(["read", array, 0, 16])[1][0] for array in (0, 1)])
peer.close()
"""


@needs_root
@pytest.mark.parametrize("name", PROVIDERS)
def test_reused_memory_shows_none_of_its_old_bytes(shared, name):
    shared(name)
    secrets = [vf.asarray(np.full(nbytes, 0x5A, np.uint8)) for nbytes in (16, 4112, 1 << 20) * 4]
    vf.sync()
    secrets.clear()
    stats = vf.stats()
    assert (stats["arrays"], stats["pooled_bytes"] >= 1 << 20) == (0, True)
    assert run_as(as_user(MEMBER, GROUP), _SCAVENGER) == "2105378 [0, 1] ['ProtocolError', 'ProtocolError']"
