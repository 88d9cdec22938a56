"""A setting that a client names and the running daemon does not have is an error."""

import dataclasses
import os

import pytest
from support.daemons import autostarting, run_python, vkfuse

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse_daemon.doctor.installation import check_daemon
from vkfuse_settings import Settings, SettingsError, load_settings
from vkfuse_settings.settings import named_settings

OTHER = {
    "state_dir": "/a", "cache_dir": "/a", "dump_shaders": "/a", "memory_limit": "none", "host_memory_limit": "1G",
    "client_memory_limit": "1G", "device_limits": "bindings=8", "disabled_features": "int64", "selection": "profile",
    "variants": "run=2", "workgroup_size": "64", "idle_timeout_s": "9", "silence_timeout_s": "9",
    "group": str(os.getegid()), "metrics_port": "9400", "verify": "true",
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
