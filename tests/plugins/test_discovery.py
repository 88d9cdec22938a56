"""A plugin that is at fault is named and skipped, and the others load."""

import re

import pytest
from support.daemons import NO_DRIVER, vkfuse, with_plugins

import vkfuse as vf

HEAD = "import os, sys\nfrom vkfuse_providers.spec import *\nVKFUSE_API_VERSION = 1\n"
REPLACES = "@hookimpl\ndef vkfuse_replacements(): yield "
OPERATION = "@hookimpl\ndef vkfuse_operations(): return [OperationInfo('twin', max, max)]"


def provider(name, opening="0 / 0", priority=-1):
    return f"@hookimpl\ndef vkfuse_provider(): return ProviderInfo({name!r}, {priority}, lambda *_: {opening})\n"


SKIPPED = {
    "absent": ("import nonesuch", "raised ModuleNotFoundError: No module named 'nonesuch'"),
    "exits": ("sys.exit('no licence')", "raised SystemExit: no licence"),
    "unparsed": ("def f(:", "raised SyntaxError"),
    "later": ("VKFUSE_API_VERSION = 2\n" + provider("a"), "it has VKFUSE_API_VERSION 2 and this vkfuse 1"),
    "unversioned": ("del VKFUSE_API_VERSION\n" + provider("b"), "it does not set VKFUSE_API_VERSION"),
    "hook": (provider("c").replace("_prov", "_pro"), "vkfuse_proider is no hook: did you mean vkfuse_provider?"),
    "undecorated": (provider("d").removeprefix("@hookimpl"), "vkfuse_provider lacks the decorator @hookimpl"),
    "arguments": (provider("e").replace("provider()", "provider(settings)"), "{'settings'} are declared"),
    "empty": ("", "it implements none of the hooks"),
    "silent": ("@hookimpl\ndef vkfuse_provider(): pass", "its hooks return nothing"),
    "mistyped": ("@hookimpl\ndef vkfuse_operations(): return 'f'", "vkfuse_operations must give OperationInfo objects"),
    "method": ("class P(Provider):\n def image_normalise(self, group): ...", "did you mean image_normalize?"),
    "kind": ("class P(Provider):\n def elementwise(self, group): ...", "did you mean fused_elementwise?"),
    "replaces": (REPLACES + "Replacement('matmul', ['cpu'], max)", "'matmul' is no entry point"),
    "capitals": (provider("Mine"), "'Mine' cannot name a provider"),
    "another_cpu": (provider("cpu"), "the provider cpu already belongs to plugin cpu of vkfuse"),
    "vulkan": (provider("f"), "the name vulkan already belongs to plugin vulkan of vkfuse"),
    "twin_2": (OPERATION, "the operation twin already belongs to plugin twin_1 of faulty-providers"),
}  # fmt: skip
LOADED = {
    "twin_1": OPERATION,
    "raises": provider("raises", priority=99),
    "crashes": provider("crashes", "os.kill(os.getpid(), 9)"),
    "elsewhere": REPLACES + "Replacement('sort', ['cpu', 'vulcan'], max)",
}


@pytest.fixture
def plugins(tmp_path):
    sources = {name: source for name, (source, _) in SKIPPED.items()} | LOADED
    for name, source in sources.items():
        (tmp_path / f"plugin_{name}.py").write_text(HEAD + source)
    return with_plugins(tmp_path, tmp_path, **{name: f"plugin_{name}" for name in sources})


def test_the_list_says_what_each_supports_and_why_any_is_skipped(plugins):
    done = vkfuse("providers", **plugins)
    assert done.returncode == 0, done.stderr
    said = dict(re.findall(r"^(\S+ \(\S+) .*\n((?:.+\n)*?)(?=\S+ \(\S+ \S+\)$|\n)", done.stdout, re.MULTILINE))
    theirs = {name.split()[0]: text for name, text in said.items() if "faulty" in name}
    assert {name for name, text in theirs.items() if "SKIPPED" in text} == set(SKIPPED)
    for name, (_, reason) in SKIPPED.items():
        assert reason in theirs[name]
    assert "cannot start  it raised ZeroDivisionError" in theirs["raises"]
    assert "cannot start  it crashed with signal 9" in theirs["crashes"]
    assert "operations    twin" in theirs["twin_1"]
    assert "sort on cpu, vulcan (not installed)" in theirs["elsewhere"]
    assert all("complex64" in said[f"{name} (vkfuse"] for name in ("cpu", "kompute", "vulkan"))
    assert "matmul_epilogue" in said["kompute (vkfuse"]


def test_a_daemon_logs_each_and_serves(plugins, start_daemon):
    daemon = start_daemon("auto", further_variables=plugins | NO_DRIVER)
    assert float(vf.arange(4.0).sum()) == 6
    assert "raises: it raised ZeroDivisionError" in vf.stats()["reason"]
    assert set(re.findall(r"skipping plugin (\w+) of faulty-providers", daemon.read_output())) == set(SKIPPED)


def test_naming_the_provider_of_a_skipped_plugin_gives_the_reason(plugins):
    done = vkfuse("serve", "--provider", "later", **plugins)
    assert done.returncode == 1
    assert "plugin later was skipped: it has VKFUSE_API_VERSION 2" in done.stderr
