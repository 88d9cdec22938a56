"""A plugin under which the daemon takes this machine for one with 400 MiB."""

from vkfuse_providers.cpu import memory

memory.allowed_nbytes = lambda: 400 << 20
