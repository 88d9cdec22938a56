import os

import numpy as np
import pytest
from support.plans import lazy, plan_of

from vkfuse_providers.cpu.provider import CpuProvider


@pytest.fixture(params=[1, 3, 12])
def run(request, monkeypatch):
    """The flat result of a function of arrays that makes one group, which reads them in order, on so many threads."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(request.param))
    provider = CpuProvider()

    def run(function, *arrays):
        plan = plan_of(function(*(lazy(*x.shape, dtype=x.dtype) for x in arrays)))
        (call,), (slot,) = plan.calls, plan.slots[len(arrays) :]
        inputs, out = [arrays[i].reshape(-1).view(np.uint8) for i in call.inputs], np.full(slot.nbytes, 0xFF, np.uint8)
        for waiting in provider.prepare(call.group)(inputs, [out], []):
            waiting.result()
        return out.view(slot.dtype)

    yield run
    provider.close()
