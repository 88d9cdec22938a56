"""The one device that arrays have. Which provider holds an array at any time is the daemon's choice."""

DEVICE = "vkfuse"
# DLPack's code for host memory, and the device's number. Values are exported as a copy there.
DLPACK_HOST = (1, 0)


def check_device(device: object) -> None:
    if device is not None and device != DEVICE:
        raise ValueError(f"device {device!r} is not known: all arrays are on {DEVICE!r}, and the daemon places them")
