"""`vkfuse install-glslang`, from a channel in a folder, and who finds what it has installed."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile

import pytest
from support.daemons import COMMAND, PATIENCE_S, autostarting, environment_in, run_python, vkfuse, wait_until

from vkfuse_settings import glslang

ARCHIVE = "glslang-99.1-0.tar.bz2"


def script(version):
    """The real glslang under another version. It notes beside itself that it has compiled."""
    answer = f'[ "$1" != --version ] || {{ echo "Glslang Version: 11:{version}.0"; exit; }}'
    return f'#!/bin/sh\n{answer}\n: >"$0.used"\nexec "{shutil.which("glslangValidator")}" "$@"\n'


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def channel(tmp_path):
    (folder := tmp_path / "channel/noarch").mkdir(parents=True)
    record = {"name": "glslang", "version": "99.1", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    paths = {"paths_version": 1, "paths": [{"_path": "bin/glslang", "path_type": "hardlink"}]}
    files = {"info/index.json": json.dumps(record), "info/paths.json": json.dumps(paths), "bin/glslang": script(99.1)}
    with tarfile.open(folder / ARCHIVE, "w:bz2") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(text), 0o755
            archive.addfile(entry, io.BytesIO(text.encode()))
    record["sha256"] = hashlib.sha256((folder / ARCHIVE).read_bytes()).hexdigest()
    (folder / "repodata.json").write_text(json.dumps({"packages": {ARCHIVE: record}}))
    return folder.parent


@pytest.fixture
def machine(tmp_path):
    """The variables of a machine whose only glslang is 12.0."""
    put(tmp_path / "old/glslangValidator", script(12.0))
    put(tmp_path / "site/sitecustomize.py", environment_in(tmp_path / "env"))
    return {
        "PATH": str(tmp_path / "old"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])),
        "XDG_DATA_HOME": str(tmp_path / "data"),
        "RATTLER_CACHE_DIR": str(tmp_path / "packages"),
        "VKFUSE_GLSLANG": "",
    }


def test_the_newest_that_runs_and_is_whole_is_found(tmp_path, monkeypatch):
    own = tmp_path / "shared", tmp_path / "users"
    monkeypatch.setattr(glslang, "own_folders", lambda: own)
    texts = {"a/glslang": "#!/bin/sh\nexit 1", "b/glslangValidator": script(9.9), "c/glslang": script(15.0)}
    texts |= {"users/bin/glslang": script("15.10")}
    broken, old, newer, newest = (put(tmp_path / name, text) for name, text in texts.items())

    def found(folders):
        monkeypatch.setenv("PATH", ":".join(str(tmp_path / each) for each in folders))
        return glslang.find()

    assert [found("x"), found("xa"), found("ab")] == [None, (broken, None), (old, (9, 9))]
    assert found("abc") == found("cba") == (newer, (15, 0)) and not glslang.find().is_new_enough
    (own[1] / glslang.READY).touch()
    assert found("abc") == (newest, (15, 10)) and glslang.find().is_new_enough
    assert glslang.find(tmp_path / "b/glslangValidator").path == old


def test_it_is_installed_once_and_daemons_and_the_service_take_it(machine, channel, tmp_path):
    tool, command = tmp_path / "env/share/vkfuse/glslang/bin/glslang", ["install-glslang", "--channel", str(channel)]
    options = {"env": os.environ | machine, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    both = [subprocess.Popen([*COMMAND, *command], **options) for _ in range(2)]
    printed, said = zip(*[each.communicate(timeout=PATIENCE_S) for each in both], strict=True)
    assert printed == (f"{tool}\n",) * 2 and "".join(said).count("installing glslang >=15.1 from") == 1, said
    again = vkfuse("install-glslang", "--channel", tmp_path / "nowhere", **machine)
    assert (again.returncode, again.stdout, again.stderr) == (0, f"{tool}\n", "")

    with autostarting(tmp_path) as environment:
        environment |= machine | {"VKFUSE_PROVIDER": "vulkan", "VKFUSE_CACHE_DIR": str(tmp_path / "cache")}
        client = "import vkfuse as vf; print(open(f'/proc/{vf.stats()[\"pid\"]}/maps').read().count('/rattler/'))"
        assert run_python(client, environment) == "0"
    assert list(tmp_path.rglob("*.used")) == [tool.with_suffix(".used")]
    vkfuse("service", "install", "--system", "--directory", tmp_path, VKFUSE_RUNTIME_DIR="", **machine)
    assert f'Environment="PATH={tool.parent}:' in (tmp_path / "vkfuse.service").read_text()

    tool.unlink()
    assert vkfuse(*command, **machine).stdout == f"{tool}\n"


def test_a_download_that_fails_or_is_killed_leaves_the_old_one_in_use(machine, channel, tmp_path):
    def install():
        return vkfuse("install-glslang", "--channel", channel, **machine)

    archive, folder = channel / "noarch" / ARCHIVE, tmp_path / "env/share/vkfuse/glslang"
    whole = archive.read_bytes()
    archive.write_bytes(whole[:99])
    done = install()
    assert (done.returncode, done.stdout) == (1, "") and f"installing from {channel} failed: " in done.stderr
    assert f"kernels are compiled with glslang 12.0 at {tmp_path}/old/" in done.stderr

    archive.unlink()
    os.mkfifo(archive)  # a download that never ends
    command, stale = [*COMMAND, "install-glslang", "--channel", channel], folder / "bin/glslang"
    put(stale, script(98.0))
    with subprocess.Popen(command, env=os.environ | machine, stderr=subprocess.DEVNULL, process_group=0) as stuck:
        try:
            wait_until(lambda: not stale.exists(), "it has cleared its folder")
        finally:
            os.killpg(stuck.pid, 9)
    assert not (folder / glslang.READY).exists()

    archive.unlink()
    archive.write_bytes(whole)
    assert install().stdout == f"{folder}/bin/glslang\n"


def test_a_named_one_that_does_not_run_is_refused_with_the_cure():
    done = vkfuse("serve", "--provider", "vulkan", "--glslang", "/nonexistent")
    assert done.returncode == 1 and "/nonexistent does not run: correct or remove the setting" in done.stderr
