"""A setting that a client names and the running daemon does not have is an error."""

import dataclasses
import os
import subprocess

import pytest
from support.daemons import COMMAND, autostarting, run_python, status_in, vkfuse, wait_until

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse_daemon.commands.doctor.installation import check_daemon
from vkfuse_settings import Settings, SettingsError, load_settings
from vkfuse_settings.settings import named_settings

OTHER = {
    "state_dir": "/a", "cache_dir": "/a", "dump_shaders": "/a", "memory_limit": "none", "host_memory_limit": "1G",
    "client_memory_limit": "1G", "device_limits": "bindings=8", "disabled_features": "int64", "selection": "profile",
    "variants": "run=2", "workgroup_size": "64", "idle_timeout_s": "9", "silence_timeout_s": "9",
    "group": str(os.getegid()), "metrics_port": "9400", "verify": "true", "glslang": "/a",
}  # fmt: skip


def connect_with(**settings):
    session.close()
    with pytest.MonkeyPatch.context() as patch:
        for name, text in settings.items():
            patch.setenv(f"VKFUSE_{name.upper()}", str(text))
        vf.sync()


def test_each_setting_that_differs_is_refused_and_another_spelling_is_not(start_daemon, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    start_daemon(state_dir=tmp_path / "state", memory_limit="1G", disabled_features="int64,float64", variants="run=4")
    compared_elsewhere = {"provider", "device", "runtime_dir", "autostart", "fusion"}
    assert OTHER.keys() == {field.name for field in dataclasses.fields(Settings)} - compared_elsewhere
    for name, text in OTHER.items():
        with pytest.raises(SettingsError, match=rf"asks for {name} .*\(VKFUSE_{name.upper()}\), .*`vkfuse stop`"):
            connect_with(**{name: text})
    (tmp_path / "a.toml").write_text('state_dir = "other"')
    with pytest.raises(SettingsError, match=f"state_dir in {tmp_path}/a.toml.* uses '{tmp_path}/state'"):
        connect_with(config=tmp_path / "a.toml")
    connect_with(state_dir=f"{tmp_path}/link/./state/", memory_limit="1024 MiB", disabled_features="Float64 int64")
    connect_with(variants=" RUN = 4", verify="no", silence_timeout_s="0.5min", host_memory_limit="none", fusion="off")
    (found, *_) = check_daemon(load_settings(), named_settings({"state_dir": "/a"}), None)
    assert (found.level, "asks for state_dir '/a'" in found.text) == ("FAULT", True)
    for command in ("status", "report", "top", "stop"):
        assert vkfuse(command, VKFUSE_STATE_DIR="/a").returncode == 0


def test_a_shared_daemon_may_override_the_machines_file(start_daemon, tmp_path, monkeypatch):
    start_daemon(group=os.getegid())
    (tmp_path / "vkfuse").mkdir()
    (tmp_path / "vkfuse" / "config.toml").write_text(f'group = {os.getegid()}\nstate_dir = "/a"')
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "nowhere"))
    connect_with(config="")
    with pytest.raises(SettingsError, match="have the shared daemon's settings changed"):
        connect_with(config="", state_dir="/a")


def test_a_flag_of_serve_wins_over_the_file_that_its_clients_read_too(tmp_path, monkeypatch):
    """As in the unit vkfuse@1, which has a state directory of its own."""
    (config := tmp_path / "a.toml").write_text('state_dir = "first"\nmemory_limit = "2G"')
    for name, text in {"CONFIG": config, "RUNTIME_DIR": tmp_path / "run", "PROVIDER": "cpu", "STATE_DIR": ""}.items():
        monkeypatch.setenv(f"VKFUSE_{name}", str(text))
    with subprocess.Popen([*COMMAND, "serve", f"--state-dir={tmp_path}/second", "--memory-limit=1G"]) as daemon:
        try:
            wait_until(lambda: status_in(tmp_path / "run"), "it answers")
            connect_with()
            with pytest.raises(SettingsError, match="VKFUSE_STATE_DIR"):
                connect_with(state_dir=tmp_path / "first")
            config.write_text('state_dir = "third"\nmemory_limit = "2G"')
            with pytest.raises(SettingsError, match=r"asks for state_dir \S+third[^;]*$"):
                connect_with()
        finally:
            daemon.terminate()


_EDIT = """
import os, select, vkfuse as vf
vf.publish("w", x := vf.arange(3), persist=True)
for line in ('host_memory_limit = "3G"', 'cache_dir = "other"\\nstate_dir = "other"'):
    with open(os.environ["VKFUSE_CONFIG"], "w") as file:
        file.write(line)
    os.kill(pid := vf.stats()["pid"], 9)
    while os.path.exists(f"/proc/{pid}"):
        select.select([], [], [], 0.01)
    try:
        print(x.tolist())
    except vf.Error as error:
        print(error)
"""


def test_a_running_program_gets_its_arrays_back_although_the_file_has_been_edited(tmp_path):
    (tmp_path / "a.toml").write_text('host_memory_limit = "2G"')
    with autostarting(tmp_path) as environment:
        environment |= {"VKFUSE_CONFIG": str(tmp_path / "a.toml"), "XDG_STATE_HOME": str(tmp_path)}
        kept, refusal = run_python(_EDIT, environment | {"VKFUSE_STATE_DIR": ""}).splitlines()
    assert (kept, refusal.startswith("this client asks for state_dir")) == ("[0, 1, 2]", True)


_STORE = """
import sys, vkfuse as vf
print(vf.ones(2).sum().item())
try:
    vf.publish("w", vf.full(1, int(sys.argv[1])), persist=True)
except vf.Error as error:
    print(error)
"""


def test_a_client_with_another_home_computes_but_keeps_away_from_the_names(tmp_path):
    with autostarting(tmp_path) as environment:
        environment |= {"XDG_STATE_HOME": str(tmp_path / "a"), "VKFUSE_IDLE_TIMEOUT_S": "none"}
        assert run_python(_STORE, environment, 1) == "2.0"
        for other in ({"XDG_STATE_HOME": str(tmp_path / "b")}, {"XDG_STATE_HOME": "", "HOME": str(tmp_path)}):
            said = run_python(_STORE, environment | other, 2)
            assert said.startswith("2.0\nby its HOME") and f"uses '{tmp_path}/a/vkfuse': set VKFUSE_STATE_DIR" in said
        named = environment | other | {"VKFUSE_STATE_DIR": f"{tmp_path}/a/vkfuse"}
        assert run_python("import vkfuse as vf; print(vf.lookup('w').tolist())", named) == "[1]"
