"""A plugin that takes the machine's speed out of idle trials: they begin soon, try one variant, and that is quicker.

Files in the folder `RIGGED_TRIALS` say what timing it is like. With `endless` it does not end, with `fatal` it kills
the serving process, and with `wrong` the variant writes nothing. Meanwhile the file `timing` is there.
"""

import os
from pathlib import Path

from vkfuse_daemon.execution import idle_tuning
from vkfuse_providers.spec import ProviderInfo, Unavailable, hookimpl
from vkfuse_providers.tuning import samples, search, tuner

VKFUSE_API_VERSION = 1

_FOLDER = Path(os.environ["RIGGED_TRIALS"])
_time, _run = tuner.Tuner.time, samples.Sample.run


def _rigged_time(self, task, *arguments):
    seconds = yield from _time(self, task, *arguments)
    assert seconds > 0 or (_FOLDER / "wrong").exists()
    (_FOLDER / "timing").touch()
    try:
        while (_FOLDER / "endless").exists():
            yield None
    finally:
        (_FOLDER / "timing").unlink()
    if (_FOLDER / "fatal").exists():
        os.kill(os.getpid(), 9)
    return 2 if task.choices.wanted == self.forced else 1


def _rigged_run(self, task):
    is_wrong = (_FOLDER / "wrong").exists() and task.choices.wanted != self._provider._tuner.forced
    return () if is_wrong else _run(self, task)


tuner.Tuner.time, samples.Sample.run = _rigged_time, _rigged_run
search._FEW, idle_tuning._AFTER_WORK_S = 1, 0.2


def _refuse(_settings, _named):
    raise Unavailable("a plugin has to bring something")


@hookimpl
def vkfuse_provider():
    return ProviderInfo("rigged", -1, _refuse)
