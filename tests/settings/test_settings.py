"""Flags, variables and the TOML file."""

import dataclasses
import inspect
import os
from pathlib import Path

import pytest

from vkfuse_daemon import cli
from vkfuse_settings import Settings, SettingsError, load_settings


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("VKFUSE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "site"))
    (tmp_path / "vkfuse").mkdir()
    return tmp_path / "vkfuse" / "config.toml"


def test_without_any_the_defaults_hold():
    assert load_settings() == Settings()


def test_a_flag_beats_a_variable_which_beats_the_file(config, monkeypatch):
    config.write_text('provider = "a"\ndevice = "a"\nmemory_limit = "1K"')
    monkeypatch.setenv("VKFUSE_PROVIDER", "b")
    monkeypatch.setenv("VKFUSE_DEVICE", "b")
    monkeypatch.setenv("VKFUSE_MEMORY_LIMIT", "")
    settings = load_settings({"provider": "c", "device": None})
    assert (settings.provider, settings.device, settings.memory_limit) == ("c", "b", 1024)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("memory_limit", "512MiB", 512 << 20),
        ("memory_limit", " 2 g ", 2 << 30),
        ("memory_limit", "8.2GB", 8_200_000_000),
        ("memory_limit", "4096B", 4096),
        (
            "device_limits",
            "binding_nbytes=1MiB, groups_per_axis = 7",
            {"binding_nbytes": 1 << 20, "groups_per_axis": 7},
        ),
        ("memory_limit", "2Gi", 2 << 30),
        ("memory_limit", ".5\u00a0gigabytes", 500_000_000),
        ("memory_limit", "1e9", 10**9),
        ("client_memory_limit", "1_024 bytes", 1024),
        ("host_memory_limit", "None", None),
        ("idle_timeout_s", "0.5", 0.5),
        ("idle_timeout_s", "5 min", 300),
        ("silence_timeout_s", "45s", 45),
        ("group", "root", 0),
        ("device", "GeForce\u00a0 RTX", "GeForce RTX"),
        ("metrics_port", "9400", 9400),
        ("autostart", "Off", False),
        ("provider", "CPU", "cpu"),
        ("cache_dir", "~/kernels", Path.home() / "kernels"),
        ("cache_dir", "kernels", Path.cwd() / "kernels"),
    ],
)
def test_values(monkeypatch, name, text, value):
    monkeypatch.setenv(f"VKFUSE_{name.upper()}", text)
    assert getattr(load_settings(), name) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("memory_limit", "lots"), ("memory_limit", "-1G"), ("memory_limit", "0"), ("memory_limit", "0.5"),
        ("memory_limit", "1,5G"), ("device_limits", "bindings"), ("idle_timeout_s", "nan"), ("fusion", "maybe"),
        ("memory_limit", "50%"), ("memory_limit", "2 gigs"), ("memory_limit", "1e99"), ("silence_timeout_s", "5ms"),
        ("group", "no such group"), ("metrics_port", "0.0.0.0:9400"), ("metrics_port", "65536"),
    ],
)  # fmt: skip
def test_a_bad_value_is_refused_with_its_source(monkeypatch, name, text):
    monkeypatch.setenv(f"VKFUSE_{name.upper()}", text)
    with pytest.raises(SettingsError, match=f"VKFUSE_{name.upper()} is '{text}': expected"):
        load_settings()


def test_a_file_saved_on_windows_with_a_path_relative_to_itself(config):
    config.write_bytes('\ufeffautostart = false\r\ncache_dir = "k\u00e9"\r\n'.encode())
    assert load_settings() == Settings(autostart=False, cache_dir=config.parent / "k\u00e9")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"memory-limit = 1", "did you mean memory_limit"),
        (b"provider = cpu", "line 1.*'provider = cpu'"),
        (b"# mine\nmemory_limit = 2G", "'memory_limit = 2G': a setting is one line"),
        (b"[vkfuse]\nprovider = 'cpu'", "at the top of the file"),
        ('provider = "cpu"'.encode("utf-16"), "UTF-8"),
        (b"provider = ['cpu']", "one string"),
        (b"cache_dir = false", "expected a path"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(config, content, message):
    config.write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        load_settings()


def test_lists_and_tables_of_toml(config):
    config.write_text('disabled_features = ["Float64", "int64"]\n[device_limits]\nbindings = 8\nshared_nbytes = "16K"')
    wanted = Settings(disabled_features=("float64", "int64"), device_limits={"bindings": 8, "shared_nbytes": 16384})
    assert load_settings() == wanted


def test_the_users_file_beats_the_machines(config, tmp_path):
    (site := tmp_path / "site" / "vkfuse").mkdir(parents=True)
    (site / "config.toml").write_text('group = 77\nprovider = "a"')
    assert (load_settings().group, load_settings().provider) == (77, "a")
    config.write_text('group = "none"')
    assert load_settings() == Settings(provider="a")


def test_a_misspelt_variable_is_refused_and_another_programs_is_not(monkeypatch):
    for name in ("VKFUSE_SERVICE_HOST", "VKFUSE_SERVICE_PORT", "VKFUSE_PORT", "VKFUSE_VERSION"):
        monkeypatch.setenv(name, "1")
    assert load_settings() == Settings()
    monkeypatch.setenv("VKFUSE_MEM_LIMIT", "1G")
    with pytest.raises(SettingsError, match="VKFUSE_MEM_LIMIT: did you mean VKFUSE_MEMORY_LIMIT"):
        load_settings()


def test_serve_has_a_flag_for_every_setting_of_the_daemon():
    flags = set(inspect.signature(cli.serve).parameters) - {"config"}
    assert flags == {field.name for field in dataclasses.fields(Settings)} - {"autostart", "fusion"}


def test_a_named_file_must_exist(tmp_path):
    with pytest.raises(SettingsError, match=r"missing\.toml"):
        load_settings({"config": tmp_path / "missing.toml"})
