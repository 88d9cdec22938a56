"""Making sure of file descriptors before they are needed: libzmq aborts the process, or hangs, when they run out."""

import contextlib
import errno
import os
import resource

from vkfuse_plan.errors import LimitExceeded


def require_descriptors(count: int) -> None:
    with contextlib.ExitStack() as stack:
        try:
            for _ in range(count):
                stack.callback(os.close, os.open("/", os.O_PATH))
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            raise LimitExceeded(
                f"connecting to the daemon takes {count} file descriptors, and fewer of this process's "
                f"{resource.getrlimit(resource.RLIMIT_NOFILE)[0]} are free: close some, or raise the limit (ulimit -n)"
            ) from None
