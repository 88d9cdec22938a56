"""What the scripts do to set a checkout up."""

import os
import subprocess

from support.daemons import ROOT


def test_kp_gets_the_addition_though_the_user_has_a_toolchain_file():
    script = "source scripts/setup.sh; sync_venv() { printenv CMAKE_TOOLCHAIN_FILE; }; build_kp"
    environment = os.environ | {"CMAKE_TOOLCHAIN_FILE": "vcpkg.cmake"}
    done = subprocess.run(["bash", "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
    assert (ROOT / "scripts/kp.cmake").samefile(done.stdout.strip())
