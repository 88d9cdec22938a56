"""Settings as people type them give what was meant, or are refused with the cause."""

import json
import os
from pathlib import Path

import pytest
from support.daemons import vkfuse

from vkfuse_settings import Settings, SettingsError, load_settings


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("VKFUSE_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "site"))
    monkeypatch.setenv("USER", "ada\r")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(params=["flag", "variable", "file"])
def typed(request, home, monkeypatch):
    """The value of a setting, given in each of the three ways."""

    def read(name, text):
        (home / "config.toml").write_text(f"{name} = {json.dumps(text)}" if request.param == "file" else "")
        if request.param == "variable":
            monkeypatch.setenv(f"VKFUSE_{name.upper()}", text)
        return getattr(load_settings({"config": "config.toml", name: text if request.param == "flag" else None}), name)

    return read


def test_paths(typed, home):
    plain = [f"{home}/a\r", f"  {home}/a ", f'"{home}/a"\r', f"' {home}/a/'", f"\u201c{home}/a\u201d", "\ufeffa\u00a0"]
    meant = dict.fromkeys([*plain, '"~/a"', "$HOME/a", "${HOME}/a\r\n", "gone/../a"], "a") | {
        "~/$USER/a-${USER}_$UID": f"ada/a-ada_{os.getuid()}",
        "job${USER}$USER/vf$UID": f"jobadaada/vf{os.getuid()}",
        "./none": "none",
        **{text: text for text in ("a$b", "my $HOME ${X} 100%h", "$5", "ada's", "run #2", 'a "b"')},
    }
    assert {text: typed("state_dir", text) for text in meant} == {text: home / name for text, name in meant.items()}


@pytest.mark.parametrize(
    ("text", "existing"), [("$HOME/a", "$HOME"), ("'a' ", "'a' "), ("none", "none"), ("a # b/c", "a # b")]
)
def test_an_odd_folder_that_exists_keeps_its_arrays(typed, home, text, existing):
    (home / existing).mkdir()
    assert typed("state_dir", text) == home / text


def test_values(typed):
    meant = [
        ("dump_shaders", "None\r", None), ("dump_shaders", "0", None), ("dump_shaders", "disabled", None),
        ("disabled_features", "none", ()),
        ("disabled_features", '["float64", "INT64"]', ("float64", "int64")), ("variants", "'none'", {}),
        ("variants", '{run = "4"}', {"run": "4"}), ("provider", '"cpu"\r', "cpu"), ("verify", "'True'", True),
        ("memory_limit", '"2 GiB"', 2 << 30), ("memory_limit", "8589934592", 8 << 30), ("memory_limit", "auto", None),
        ("metrics_port", '"9400"', 9400), ("cache_dir", '""\r', Settings().cache_dir),
    ]  # fmt: skip
    assert [(name, text, typed(name, text)) for name, text, _ in meant] == meant


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("state_dir", "none", "leave it unset for the default, or write ./none"),
        ("dump_shaders", "true", "expected a path"),
        ("state_dir", "$SCRATCH_OF_NOBODY/a", "the variable SCRATCH_OF_NOBODY is not set"),
        ("state_dir", "/job${ID_OF_NOBODY}", "the variable ID_OF_NOBODY is not set"),
        ("state_dir", '~/"my arrays"', "quotes round all of it"),
        ("state_dir", "/a\r/b\r", "no carriage return in it"),
        ("state_dir", "${HOME", "only ~, .NAME"),
        ("state_dir", "~nobody-at-all/a", "no user has that name"),
        ("state_dir", '"/a', "quotes at both ends"),
        ("state_dir", '/a"', "quotes at both ends"),
        ("runtime_dir", "/run/user/$(id -u)/a", "only ~, .NAME"),
        ("cache_dir", "${XDG_CACHE_HOME:-/a}/b", "only ~, .NAME"),
        ("cache_dir", "/a  # the fast disk", "a comment on a line of its own"),
        ("memory_limit", "4096", "4096MiB"),
        ("host_memory_limit", "1.5", "1.5GiB"),
        ("client_memory_limit", "512", "512MiB"),
    ],
)
def test_what_cannot_be_meant_is_refused(typed, name, text, cause):
    with pytest.raises(SettingsError, match=cause):
        typed(name, text)


def test_values_of_toml_that_are_no_strings(home):
    (home / "a.toml").write_text("dump_shaders = false\ndisabled_features = []\nmemory_limit = 4_294_967_296")
    assert load_settings({"config": ' "$HOME/a.toml"\r'}) == Settings(memory_limit=4 << 30)
    (home / "a.toml").write_text("memory_limit = 4096")
    with pytest.raises(SettingsError, match=r"a\.toml is 4096: expected a unit"):
        load_settings({"config": "a.toml"})


@pytest.mark.parametrize("variable", ["\ufeffVKFUSE_STATE_DIR", "export VKFUSE_STATE_DIR", "VKFUSE_STATE_DIR "])
def test_a_name_that_an_env_file_has_spoilt(home, monkeypatch, variable):
    monkeypatch.setenv(variable, "/a")
    with pytest.raises(SettingsError, match="did you mean VKFUSE_STATE_DIR"):
        load_settings()


def test_a_daemon_from_an_env_file_saved_on_windows(home):
    variables = {"VKFUSE_RUNTIME_DIR": '"$HOME/run"\r', "VKFUSE_PROVIDER": "cpu\r", "VKFUSE_DUMP_SHADERS": "none\r"}
    served = vkfuse("serve", "--idle-timeout-s", "0.01", "--state-dir", "./none", "--cache-dir", "", **variables)
    assert f" in {home}/run: " in served.stderr
    assert set(Path().iterdir()) <= {Path("run"), Path("none")}


def test_serve_fills_in_the_variables_that_it_then_drops(home):
    (home / "a.toml").write_text('runtime_dir = "$TMPDIR/run"\nstate_dir = "$PWD/state"\nidle_timeout_s = 0.01')
    # A relative library path has the command start again.
    variables = {"TMPDIR": str(home), "PWD": str(home), "LD_LIBRARY_PATH": "lib"}
    assert f" in {home}/run: " in vkfuse("serve", "--provider=cpu", "--config=a.toml", **variables).stderr
