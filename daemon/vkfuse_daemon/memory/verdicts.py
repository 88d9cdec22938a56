"""Results of checks that are still on the device. Work goes on without them, and only a reader has to wait."""

from collections.abc import Sequence

from vkfuse_daemon.residency import Resident
from vkfuse_daemon.waiting import Work
from vkfuse_plan.wire.messages import Failure
from vkfuse_providers.spec import Verdict

# Every group passes on all that are open, so a client that runs far ahead waits for the oldest.
_MAX_OPEN = 16


def first_failure(verdicts: Sequence[Verdict]) -> Work[Failure | None]:
    for verdict in verdicts:
        if not verdict.done():
            yield verdict
        if verdict.error is not None:
            return Failure.of(verdict.error)
    return None


def inherited(verdicts: Sequence[Verdict]) -> Work[tuple[tuple[Verdict, ...], Failure | None]]:
    """Those of a group's inputs that are still open, and the failure of any other."""
    distinct = list(dict.fromkeys(verdicts))
    still_open = tuple([each for each in distinct if not each.done()][-_MAX_OPEN:])
    return still_open, (yield from first_failure([each for each in distinct if each not in still_open]))


def is_sound(array: Resident) -> bool:
    """Whether all its checks are known to have passed. It then forgets them."""
    for verdict in array.verdicts:
        if verdict.error is not None or not verdict.done():
            return False
    array.verdicts = ()
    return True


def require_sound(array: Resident) -> Work[None]:
    """Raises the array's failure, or that of a check that it depends on."""
    if (failure := array.failure or (yield from first_failure(array.verdicts))) is not None:
        raise failure.exception()
