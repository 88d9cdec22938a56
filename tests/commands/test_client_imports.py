import os

from support.daemons import run_python

HEAVY = {"kp", "vulkan", "pluggy", "typer", "rich", "numpy.random", "hashlib"}
HEAVY |= {"vkfuse_daemon", "vkfuse_providers", "vkfuse._jit.reads"}


def test_importing_vkfuse_loads_no_driver_plugin_system_or_command_line():
    loaded = set(run_python("import sys, vkfuse; print(*sys.modules)", os.environ).split())
    assert "vkfuse" in loaded
    assert not loaded & HEAVY
