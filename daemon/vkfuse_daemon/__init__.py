"""The daemon that owns the device, and the `vkfuse` command."""
