"""Flags, variables and the TOML file."""

import os
from pathlib import Path

import pytest

from vkfuse_settings import Settings, SettingsError, load_settings


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("VKFUSE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "vkfuse").mkdir()
    return tmp_path / "vkfuse" / "config.toml"


def test_without_any_the_defaults_hold():
    assert load_settings() == Settings()


def test_a_flag_beats_a_variable_which_beats_the_file(config, monkeypatch):
    config.write_text('provider = "a"\ndevice = "a"\nmemory_limit = 1')
    monkeypatch.setenv("VKFUSE_PROVIDER", "b")
    monkeypatch.setenv("VKFUSE_DEVICE", "b")
    monkeypatch.setenv("VKFUSE_MEMORY_LIMIT", "")
    settings = load_settings({"provider": "c", "device": None})
    assert (settings.provider, settings.device, settings.memory_limit) == ("c", "b", 1)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("memory_limit", "512MiB", 512 << 20),
        ("memory_limit", " 2 g ", 2 << 30),
        ("memory_limit", "8.2GB", 8_200_000_000),
        ("memory_limit", "4096", 4096),
        (
            "device_limits",
            "binding_nbytes=1MiB, groups_per_axis = 7",
            {"binding_nbytes": 1 << 20, "groups_per_axis": 7},
        ),
        ("idle_timeout_s", "0.5", 0.5),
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
        (b"provider = cpu", "line 1"),
        ('provider = "cpu"'.encode("utf-16"), "UTF-8"),
        (b"provider = ['cpu']", "one string"),
        (b"cache_dir = false", "expected a path"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(config, content, message):
    config.write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        load_settings()


def test_a_named_file_must_exist(tmp_path):
    with pytest.raises(SettingsError, match=r"missing\.toml"):
        load_settings({"config": tmp_path / "missing.toml"})
