"""Which daemons a machine's workers are dealt."""

import os
import re
import shutil
from pathlib import Path

import pytest
from support.daemons import ROOT, only_lavapipe, run_python, supervisor_frozen

from vkfuse.dask import Daemons, _placement
from vkfuse_settings import Settings


@pytest.mark.parametrize(
    ("kinds", "chosen"),
    [
        (["integrated GPU", "discrete GPU", "software", "discrete GPU"], [1, 3]),
        (["software", "virtual GPU", "virtual GPU"], [1, 2]),
        (["software"], []),
    ],
)
def test_the_best_kind_of_gpu_is_used(kinds, chosen):
    assert _placement.gpus_among(kinds) == chosen


def test_a_machine_without_gpus_keeps_its_ordinary_daemon(monkeypatch):
    for name, value in only_lavapipe().items():
        monkeypatch.setenv(name, value)
    assert _placement.choices(Settings(), None, None) == [{}]


def test_each_gpu_gets_the_daemon_of_its_systemd_unit(monkeypatch, tmp_path):
    command = re.search("ExecStart=.*serve (.*)", (ROOT / "systemd/user/vkfuse@.service").read_text())[1]

    def of_unit(index):
        words = re.sub("%[iI]", str(index), re.sub("%[th]", str(tmp_path), command)).split()
        return {
            f"VKFUSE_{flag[2:].upper().replace('-', '_')}": value
            for flag, value in zip(words[::2], words[1::2], strict=True)
        }

    settings = Settings(runtime_dir=tmp_path / "vkfuse", state_dir=tmp_path / ".local/state/vkfuse")
    monkeypatch.setattr(_placement, "_gpus", lambda: [0, 2])
    assert _placement.choices(settings, None, None) == [of_unit(0), of_unit(2)]
    assert _placement.choices(settings, None, [1]) == [of_unit(1)]
    assert _placement.choices(Settings(device="2"), None, None) == [{}]
    monkeypatch.setattr(_placement, "_gpus", lambda: [0])
    assert _placement.choices(settings, None, None) == [{}]
    (folder := Path(of_unit(0)["VKFUSE_RUNTIME_DIR"])).mkdir()
    (folder / "link.sock").touch()
    assert _placement.choices(settings, None, None) == [of_unit(0)]


_ON_A_UNIT = """
import distributed, vkfuse.dask, vkfuse as vf
with distributed.Client(processes=False, n_workers=1, dashboard_address=None) as client:
    client.register_plugin(vkfuse.dask.Daemons(devices=[1]))
    print(client.submit(lambda: vf.stats()["pid"]).result())
"""


def test_a_unit_keeps_its_own_state_directory(start_daemon, tmp_path):
    """The system's is /var/lib/vkfuse-1, and a user's does not follow XDG_STATE_HOME."""
    daemon = start_daemon("cpu", runtime_dir=tmp_path / "vkfuse-1", device="1")
    chosen = {"VKFUSE_RUNTIME_DIR": str(tmp_path / "vkfuse"), "VKFUSE_STATE_DIR": ""}
    assert run_python(_ON_A_UNIT, os.environ | chosen) == str(daemon.pid)


def test_workers_know_their_daemon_after_a_logout(start_daemon, tmp_path):
    settings = Settings(runtime_dir=start_daemon("cpu", runtime_dir=tmp_path / "user" / "run").runtime_dir)
    with supervisor_frozen(settings.runtime_dir):
        shutil.rmtree(tmp_path / "user")
        (tmp_path / "user").touch()  # so that the folder cannot be made again
    assert _placement.is_listening(settings)
    assert _placement.identity(settings) != _placement.identity(Settings(runtime_dir=tmp_path / "user" / "other"))


@pytest.mark.parametrize("given", [{"devices": []}, {"runtime_dirs": "/run"}, {"devices": [0], "runtime_dirs": ["a"]}])
def test_what_the_plugin_refuses(given):
    with pytest.raises(ValueError, match="Daemons: "):
        Daemons(**given)


WITHOUT_DASK = """
import sys, vkfuse
assert not {"dask", "distributed"} & set(sys.modules)
sys.modules["distributed"] = None
try:
    import vkfuse.dask
except ImportError as error:
    print(error)
"""


def test_dask_is_an_extra():
    assert "pip install 'vkfuse[dask]'" in run_python(WITHOUT_DASK, os.environ)
