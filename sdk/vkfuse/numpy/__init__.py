"""NumPy's namespace, with its defaults and meanings, on arrays that live in the daemon: `import vkfuse.numpy as np`."""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING

from vkfuse.numpy import _modules

if _TYPE_CHECKING:
    from numpy import *  # noqa: F403

_modules.install(_sys.modules[__name__])
