"""Which provider and device a daemon takes, and what it says of a choice that does not exist."""

import re

import pytest
from support.daemons import GPU_PROVIDERS, NO_DRIVER, PROVIDERS, only_lavapipe, vkfuse, without_addition


def serve(*flags, **variables):
    """What a daemon says that starts, or fails to, and leaves at once."""
    served = vkfuse("serve", "--idle-timeout-s", "0.01", *flags, **variables)
    assert "Traceback" not in served.stderr
    assert served.returncode == (0 if "serving" in served.stderr else 1)
    return served.stderr


@pytest.mark.one_gpu
@pytest.mark.parametrize("name", GPU_PROVIDERS)
@pytest.mark.parametrize("device", ["0", "LLVMpipe"])
def test_a_device_by_index_or_by_part_of_its_name(name, device):
    assert f"serving {name} on llvmpipe" in serve("--provider", name, "--device", device, **only_lavapipe())


@pytest.mark.parametrize(("name", "device"), [("kompute", "abacus"), ("vulkan", "1")])
def test_an_unknown_device_lists_those_that_exist(name, device):
    said = serve("--provider", name, "--device", device, **only_lavapipe())
    assert f"no device '{device}' among the Vulkan devices (0: llvmpipe" in said
    assert "serving" not in said


def test_auto_does_not_hide_an_unknown_device():
    assert "no device 'abacus' among the Vulkan devices (0: llvmpipe" in serve("--device", "abacus", **only_lavapipe())


@pytest.mark.parametrize(
    ("flags", "choices"),
    [
        (["--provider", "abacus"], {"auto", *PROVIDERS}),
        (["--provider", "vulkan", "--disabled-features", "int64,abacus"], {"float64", "int64", "host_import"}),
        (["--provider", "kompute", "--device-limits", "abacus=1"], {"binding_nbytes", "bindings"}),
    ],
    ids=["provider", "feature", "limit"],
)
def test_an_unknown_name_lists_those_that_exist(flags, choices):
    (listed,) = re.findall(r"^vkfuse: .*'abacus': choose from (.*)", serve(*flags), re.MULTILINE)
    assert set(listed.split(", ")) >= choices


def test_auto_takes_the_cpu_over_a_software_device():
    said = serve(**only_lavapipe())
    assert "serving cpu" in said
    assert all(f"{name}: no hardware GPU among the Vulkan devices (0: llvmpipe" in said for name in GPU_PROVIDERS)


def test_auto_takes_the_cpu_when_no_vulkan_driver_works_and_says_why():
    said = serve(**NO_DRIVER)
    assert "serving cpu" in said
    assert all(f"{name}: no Vulkan driver" in said for name in GPU_PROVIDERS)


def test_auto_takes_kompute_first_on_a_device_that_was_named():
    assert "serving kompute on llvmpipe" in serve("--device", "0", **only_lavapipe())


def test_auto_takes_vulkan_where_kompute_would_be_slower_and_says_why(tmp_path):
    said = serve("--device", "0", **only_lavapipe(), **without_addition(tmp_path))
    assert "serving vulkan on llvmpipe" in said and "without vkfuse's addition to kp: scripts/run" in said
    said = serve("--device", "0", "--disabled-features", "async_submit", **only_lavapipe())
    assert "serving vulkan on llvmpipe" in said and "while async_submit is among the disabled_features" in said
