import re
import shutil
from pathlib import Path

import pytest
from support.daemons import GPU_PROVIDERS, NO_DRIVER, PROVIDERS, environment_in, only_lavapipe, without_addition

import vkfuse as vf
from vkfuse_daemon.commands.doctor import machine
from vkfuse_daemon.commands.doctor.machine import DeviceFile
from vkfuse_daemon.commands.doctor.probe import Device, Survey


@pytest.fixture
def doctor(run):
    """What it said, as {"level subject": text}. It must fail exactly when it finds a fault."""

    def doctor(*arguments, **options):
        done, said = run("vkfuse_daemon", "doctor", *arguments, **options), {}
        for level, subject, text in re.findall(r"^(ok|advice|FAULT) +(\S+) +(.*(?:\n .*)*)", done.stdout, re.MULTILINE):
            said[f"{level} {subject}"] = said.get(f"{level} {subject}", "") + text
        assert done.returncode == bool(faults(said)), done.stdout + done.stderr
        assert all("cure: " in said[f"FAULT {subject}"] for subject in faults(said))
        return said

    return doctor


def faults(said):
    return {key.removeprefix("FAULT ") for key in said if key.startswith("FAULT ")}


@pytest.fixture
def site(tmp_path):
    """A module here stands in for the installed one of its name."""
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


def test_a_sound_machine_with_a_software_device_and_a_running_daemon(doctor, start_daemon):
    daemon = start_daemon()
    x = vf.asarray([1, 2])
    vf.sync()
    said = doctor(**only_lavapipe())
    assert not faults(said)
    assert {"ok loader", "ok glslang", "ok kp", "ok settings", "ok runtime_dir", "ok cache_dir"} <= said.keys()
    assert re.fullmatch(r"device 0: llvmpipe .*, software, Vulkan 1\.\d", said["ok driver"])
    assert "the only Vulkan device is a software one" in said["advice driver"]
    assert all("gave NumPy's answers" in said[f"ok {name}"] for name in PROVIDERS)
    assert said["ok auto"].startswith("picks cpu")
    assert re.match(f"pid {daemon.pid} runs cpu .* clients: 1, arrays: 1", said["ok daemon"])
    assert (vf.stats()["plans_run"], x.tolist()) == (0, [1, 2])


def test_what_is_merely_absent_is_advice(doctor, site):
    (site / "sitecustomize.py").write_text(f"import sys; sys.modules['kp'] = None\n{environment_in(site)}")
    said = doctor(plugins=["absent"], PATH=str(site), XDG_DATA_HOME=str(site), VKFUSE_GLSLANG="", **NO_DRIVER)
    assert not faults(said)
    assert "cure: unset VK_DRIVER_FILES VK_ICD_FILENAMES" in said["advice driver"]
    assert re.search("cure: vkfuse install-glslang .*apt-get install glslang-tools", said["advice glslang"])
    assert "cure: scripts/run" in said["advice kp"]
    assert said["advice kompute"] == "not tried: it needs a Vulkan device and glslang and kp"
    assert "its card is unplugged" in said["advice absent"]
    assert "cure: vkfuse serve" in said["advice daemon"]


def test_a_plain_kp_is_advice_with_its_cure(doctor, site):
    without_addition(site)
    said = doctor(**only_lavapipe())
    assert not faults(said)
    assert "lacks vkfuse's addition" in said["advice kompute"] and "cure: scripts/run" in said["advice kompute"]


def test_a_driver_that_crashes_is_a_fault_and_the_checks_go_on(doctor, site):
    (site / "vulkan.py").write_text("import os; print('loading', flush=True); os.kill(os.getpid(), 9)")
    said = doctor()
    assert faults(said) == {"driver", "auto"}
    assert "crashed with signal 9" in said["FAULT driver"]
    assert "export VKFUSE_PROVIDER=cpu" in said["FAULT auto"]
    assert "ok cpu" in said


def test_each_way_in_which_a_provider_can_fail(doctor):
    said = doctor(plugins=["skewed", "crashing", "doomed", "idle", "misspelt"], **NO_DRIVER)
    assert faults(said) == {"skewed", "crashing", "doomed", "misspelt"}
    assert "wrong answers" in said["FAULT skewed"]
    assert "crashed with signal 9" in said["FAULT crashing"]
    assert "a small plan failed" in said["FAULT doomed"]
    assert "pip install --force-reinstall faulty-providers" in said["FAULT misspelt"]
    assert "partly on the CPU" in said["advice idle"]


def test_a_wrong_device_and_folders_that_cannot_be_used(doctor, tmp_path):
    (tmp_path / "file").touch()
    flags = ["--device", "abacus", "--runtime-dir", "file/run"]
    said = doctor(*flags, VKFUSE_CACHE_DIR="file/cache", VKFUSE_PROVIDER="nonesuch", **only_lavapipe())
    assert faults(said) == {"settings", "runtime_dir", "cache_dir", "auto", *GPU_PROVIDERS}
    assert "unknown provider 'nonesuch'" in said["FAULT settings"]
    assert re.search(r"no device 'abacus' .*0: llvmpipe.*\n.*unset VKFUSE_DEVICE", said["FAULT vulkan"])


def test_a_named_provider_without_a_loader_and_a_daemon_that_runs_another(doctor, start_daemon, site):
    start_daemon()
    (site / "vulkan.py").write_text("raise OSError('libvulkan.so.1: cannot open shared object file')")
    said = doctor(VKFUSE_PROVIDER="vulkan")
    assert faults(said) == {"vulkan", "daemon"}
    assert re.search("cure: .*(libvulkan1|vulkan.*-loader)", said["advice loader"])
    assert "cure: vkfuse stop" in said["FAULT daemon"]


def test_settings_that_cannot_be_read_and_a_broken_glslang(doctor, site, tmp_path):
    (tmp_path / "config.toml").write_text("provder = 'cpu'")
    (site / "glslangValidator").symlink_to(shutil.which("false"))
    (site / "sitecustomize.py").write_text(environment_in(site))
    said = doctor("--config", "config.toml", PATH=str(site), XDG_DATA_HOME=str(site), **NO_DRIVER)
    assert faults(said) == {"settings", "glslang"}
    assert "did you mean provider?" in said["FAULT settings"]
    assert "failed with status 1" in said["FAULT glslang"]


def test_the_device_files_of_gpus_are_found(tmp_path):
    (tmp_path / "dri").mkdir()
    for name in ("dri/card0", "dri/renderD128", "nvidia0", "nvidiactl", "nvidia-uvm", "null"):
        (tmp_path / name).touch()
    found = {each.path.name: each.is_usable for each in machine.device_files(tmp_path)}
    assert found == {"renderD128": True, "nvidia0": True, "nvidiactl": True}


@pytest.mark.parametrize(("has_gpu", "level"), [(False, "FAULT"), (True, "advice")])
def test_a_closed_device_file_is_a_fault_while_no_gpu_is_reached(has_gpu, level):
    files = [DeviceFile(Path("/dev/dri/renderD128"), False, "render"), DeviceFile(Path("/dev/nvidia0"), False)]
    by_group, by_list = machine.check_device_files(files, has_gpu=has_gpu)
    assert (by_group.level, by_list.level) == (level, level)
    assert "usermod -aG render" in by_group.cure
    assert by_list.cure.endswith('setfacl -m "u:$USER:rw" /dev/nvidia0')


def test_an_nvidia_card_that_vulkan_does_not_list_gets_the_cure_for_nvidia(monkeypatch):
    for name in NO_DRIVER:
        monkeypatch.delenv(name, raising=False)
    files, software = [DeviceFile(Path("/dev/nvidia0"), True)], Device("llvmpipe", "software", (1, 3))
    *_, last = machine.check_vulkan(Survey(True, (software,)), files)
    assert (last.level, "NVIDIA_DRIVER_CAPABILITIES=all" in last.cure) == ("advice", True)
    with_card = Survey(True, (Device("A card", "discrete GPU", (1, 3)), software))
    assert {finding.level for finding in machine.check_vulkan(with_card, files)} == {"ok"}
