"""Plans made without a daemon."""

import numpy as np

from vkfuse._array import wrap
from vkfuse_plan import ops
from vkfuse_plan.fusion.planner import make_plan
from vkfuse_plan.fusion.traces import trace
from vkfuse_plan.graph import Node
from vkfuse_plan.wire.validate import validate


def lazy(*shape, dtype=np.float32):
    """An array that has a shape and a dtype but no values: it can be planned, but not run."""
    return wrap(Node(ops.INPUT, (), shape, np.dtype(dtype)))


def plan_of(*outputs, fused=True):
    """The validated plan for arrays or nodes."""
    plan = make_plan(trace([getattr(each, "node", each) for each in outputs], fused=fused)).plan
    validate(plan)
    return plan


def planned_kinds(*outputs, fused=True):
    return [call.group.kind for call in plan_of(*outputs, fused=fused).calls]
