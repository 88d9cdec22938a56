"""What must hold for any bytes that a client sends. The seeded tests and the fuzzer both ask this."""

import contextlib
import functools
from concurrent.futures import Future

import msgspec
import numpy as np

from support.mutations import is_small
from vkfuse_plan import ops, plan
from vkfuse_plan.describe import describe
from vkfuse_plan.errors import LimitExceeded, ProtocolError
from vkfuse_plan.wire import greetings, messages
from vkfuse_plan.wire.validate import validate
from vkfuse_providers.cpu.provider import CpuProvider

_GUARD_NBYTES = 64

_provider = functools.cache(CpuProvider)


def _loads_in(value):
    if isinstance(value, plan.Load):
        yield value
    elif isinstance(value, msgspec.Struct | tuple):
        for each in value if isinstance(value, tuple) else msgspec.structs.astuple(value):
            yield from _loads_in(each)


def _check_addresses(source):
    """Lists every address, where the validator reckons with the two ends, and finds loads that it was not shown."""
    for call in source.calls:
        shown = [(step, shape) for step, shape in call.group.leaves() if isinstance(step, plan.Load)]
        assert {step for step, _ in shown} == set(_loads_in(call.group))
        for load, shape in shown:
            addresses = np.array([load.offset])
            for length, stride in zip(shape, load.strides, strict=True):
                addresses = np.add.outer(addresses, stride * np.arange(length)).ravel()
            assert 0 <= addresses.min() <= addresses.max() < source.slots[call.inputs[load.operand]].size


def _run_between_guards(source, fill):
    """The bytes of every slot, in memory that was full of `fill`. None if the data was refused."""
    arenas = [np.full(slot.nbytes + 2 * _GUARD_NBYTES, fill, np.uint8) for slot in source.slots]
    buffers = [arena[_GUARD_NBYTES:-_GUARD_NBYTES] for arena in arenas]
    inputs = [some_values(slot, np.random.default_rng(0)) for slot in source.slots[: source.input_count]]
    for buffer, values in zip(buffers, inputs, strict=False):
        buffer[:] = np.frombuffer(values, np.uint8)
    for call in source.calls:
        scalars = [np.ones((), source.scalars[index]).tobytes() for index in call.scalars]
        task = _provider().prepare(call.group)
        try:
            for awaited in task([buffers[i] for i in call.inputs], [buffers[i] for i in call.outputs], scalars):
                if isinstance(awaited, Future):
                    awaited.result()
        except tuple(kind for kind, _ in ops.FAULTS.values()) as error:
            if is_about_data(call.group, type(error).__name__, str(error)):
                return None
            raise
    assert all((arena[:_GUARD_NBYTES] == fill).all() and (arena[-_GUARD_NBYTES:] == fill).all() for arena in arenas)
    found = [buffer.tobytes() for buffer in buffers]
    assert found[: len(inputs)] == inputs
    return found


def is_about_data(group, error_name, message):
    """Whether a sound plan may raise this for its data."""
    if "negative integer powers" in message:  # NumPy's own, in a plan that left out the check
        return True
    if isinstance(group, plan.CheckGroup):
        return error_name == ops.FAULTS[group.fault][0].__name__
    return isinstance(group, plan.HostGroup) and error_name == "LinAlgError"


def some_values(slot, rng):
    """Small numbers. As indices, many are a little out of range, which is where other arrays lie."""
    return rng.integers(-40, 40, slot.size).astype(slot.dtype).tobytes()


def _decode_request(raw):
    return messages.decode_commands(messages.decode_request(raw).commands)


def check(raw):
    """Returns how far the bytes got: "refused", "valid" or "run"."""
    for decode in (greetings.decode_greeting, greetings.decode_share, _decode_request):
        with contextlib.suppress(ProtocolError):
            assert messages.encode(decode(messages.encode(decoded := decode(raw)))) == messages.encode(decoded)
    try:
        validate(source := messages.decode_plan(raw))
    except (ProtocolError, LimitExceeded):
        return "refused"
    for call in source.calls:
        describe(call.group)
    if not is_small(source):
        return "valid"
    _check_addresses(source)
    if any(isinstance(call.group, plan.CustomGroup) for call in source.calls):  # only its plugin could run it
        return "valid"
    assert _run_between_guards(source, 0x11) == _run_between_guards(source, 0xEE), "old bytes reach a result"
    return "run"
