"""Runs a function, and follows each frame of the user's code under it."""

import gc
import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple, TypeAlias

from vkfuse._core.sizes import Abandoned, Sizes
from vkfuse._core.tracing import answer_listener
from vkfuse._jit.reads import events
from vkfuse._jit.reads.bytecode import instructions, usual_blocks
from vkfuse._jit.reads.calls import Calls, Step, Value
from vkfuse._jit.reads.frames import Shadow
from vkfuse._jit.reads.modules import FOLLOWED, Role, role_of
from vkfuse._jit.reads.objects import is_a
from vkfuse._jit.reads.places import Location
from vkfuse._jit.reads.record import Record
from vkfuse._jit.reads.stand_ins import StandIns
from vkfuse_plan.errors import TracingError
from vkfuse_plan.fusion.planner import collector_paused

# The id of its code, and its offset.
Instruction: TypeAlias = tuple[int, int]
_LOADS = "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"


class Trail(NamedTuple):
    """The instructions that have run, and those of them that had an effect."""

    instructions: set[Instruction]
    effects: set[Instruction]


class Watch:
    """With `sizes`, the function is stopped where it leaves `allowed`, and before an effect that may keep a symbol.

    Not all effects are seen, such as a write to a NumPy array, so code that is new must not run on symbols at all.
    """

    def __init__(self, sizes: Sizes | None, allowed: Trail) -> None:
        self._sizes, self._allowed = sizes, allowed
        self._new_blocks: dict[int, bool] = {}
        self._handled = sys.exception()
        self.trail = Trail(set(), set())
        self.record = Record(self._locate)
        self.stand_ins = StandIns(self.record, has_symbols=sizes is not None)
        self._calls = Calls(self.record, self.stand_ins)
        self._shadows: dict[FrameType, Shadow] = {}
        self._running: list[Shadow] = []
        self._roles: dict[int, tuple[Role, object]] = {}
        self._top: FrameType | None = None
        self._first_step = Step()
        self._has_events = False

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The function is the first of the roots. If it uses what no call can repeat, this raises at that line."""
        keywords = {name: Value(each) for name, each in kwargs.items()}
        callee = Value(function, frozenset({self.record.read(function, "roots[0]")}))
        self._first_step = self._calls.call(callee, list(map(Value, args)), keywords)
        token = answer_listener.set(self.record.use_answer)
        try:
            # The collector would run destructors and callbacks in the midst of the function's frames.
            with collector_paused(), events.listening(self):
                result = self._start(function, args, kwargs)
        finally:
            answer_listener.reset(token)
            is_complete, self._top = self._has_events and not self._running, None
            self._shadows.clear()
            self._running.clear()
            returned, self._first_step = self._first_step.result.sources, Step()
        if not is_complete:
            self.lose()
        if self.record.is_loose_seen_inside:
            self.record.look_inside_loose()
        self.record.use(returned | self.record.opened(result))
        if (refusal := self.record.refusal()) is not None:
            traceback = None
            for frame, offset, line in refusal[1]:
                traceback = TracebackType(traceback, frame, offset, line)
            raise TracingError(refusal[0]).with_traceback(traceback)
        return result

    def _start(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._top = sys._getframe()
        try:
            return function(*args, **kwargs)
        finally:
            self._top = None

    def _locate(self) -> Location:
        frames = [each.frame for each in reversed(self._running) if self._role(each.frame) is not Role.STANDARD]
        return [(frame, frame.f_lasti, frame.f_lineno) for frame in frames]

    def _role(self, frame: FrameType) -> Role:
        if (found := self._roles.get(id(frame.f_globals))) is None:
            found = self._roles[id(frame.f_globals)] = role_of(frame.f_globals), frame.f_globals
        return found[0]

    def lose(self) -> None:
        self.record.give_up()

    def _step(self) -> Step:
        return self._running[-1].step if self._running else self._first_step

    def enter(self, frame: FrameType) -> bool:
        self._has_events = True
        step, role = self._step(), self._role(frame)
        step.unless_python = ()
        if role in (Role.VKFUSE, Role.NUMPY, Role.QUIET) or step.is_quiet or self._top is None:
            return False
        if role is Role.USER and frame.f_code.co_flags & inspect.CO_GENERATOR:
            return self._safely(self._follow, frame, step)  # whoever asks for the items, as a progress bar does
        caller, parent = frame.f_back, self._running[-1].frame if self._running else self._top
        if role is Role.STANDARD and caller is not parent:
            return False
        while caller is not parent:
            if caller is None or self._role(caller) in (Role.QUIET, Role.EXTERNAL):
                return False
            caller = caller.f_back
        if role not in FOLLOWED:
            self.lose()
            return False
        return self._safely(self._follow, frame, step)

    def _safely(self, handle: Callable[..., None], *args: Any) -> bool:
        """An error here would surface in the user's code. Without a whole record, the next call traces again."""
        try:
            handle(*args)
        except Exception:  # noqa: BLE001
            self.lose()
            self._top = None
            self._shadows.clear()
        return self._top is not None

    def _follow(self, frame: FrameType, step: Step) -> None:
        is_called = step.calls(frame)
        if not is_called:
            self.record.use(step.result.sources)
        if (shadow := self._shadows.get(frame)) is None:
            shadow = self._shadows[frame] = Shadow(frame, self._calls, step if is_called else Step())
            if not (is_called or self.record.is_made(frame.f_code)):
                self._find_function(shadow)
        self._running.append(shadow)

    def _find_function(self, shadow: Shadow) -> None:
        """A frame does not know its function, which has the closure, and is in no place if an operator called it."""
        code, variables, record = shadow.frame.f_code, shadow.locals(), self.record
        if code.co_argcount:
            first: Any = variables.get(code.co_varnames[0])
            kind = first if is_a(first, type) else type(first)
            for name in [name for base in kind.__mro__ for name, each in vars(base).items() if _runs(each, code)]:
                record.use([record.class_attribute(kind, name)])
        if not record.knows_closure(code, variables):
            for each in gc.get_referrers(code):
                if _runs(each, code):
                    record.weak_root(each)
        if not record.knows_closure(code, variables):
            self.lose()

    def instruction(self, frame: FrameType, offset: int) -> None:
        if (shadow := self._shadows.get(frame)) is not None:
            count = len(self.record.effects)
            self._safely(shadow.advance, offset)
            self.trail.instructions.add(instruction := (id(frame.f_code), offset))
            if self._sizes is not None:
                is_new = instruction not in self._allowed.instructions or self._has_new_block(frame.f_code)
                if is_new and self._may_stop(shadow):
                    raise Abandoned
            if len(self.record.effects) > count:
                self._before_effect(shadow, instruction, self.record.effects[count:])

    def _has_new_block(self, code: CodeType) -> bool:
        """Inside a `try` that no trace has entered it would be too late to stop, so such code is not begun."""
        if id(code) not in self._new_blocks:
            run = {x.block for x in instructions(code).values() if (id(code), x.offset) in self._allowed.instructions}
            self._new_blocks[id(code)] = not usual_blocks(code) <= run
        return self._new_blocks[id(code)]

    def _may_stop(self, shadow: Shadow) -> bool:
        """Only where that skips no clean-up, such as a pending `__exit__`, and starts none that is new."""
        now = shadow.instruction
        if sys.exception() is not self._handled or not (now.depth == 0 or now.name.startswith(_LOADS)):
            return False
        blocks = [(id(each.frame.f_code), each.instruction.block) for each in self._running]
        return all(block[1] is None or block in self._allowed.instructions for block in blocks)

    def _before_effect(self, shadow: Shadow, instruction: Instruction, effects: list[Hashable]) -> None:
        self.trail.effects.add(instruction)
        if self._sizes is None:
            return
        if instruction not in self._allowed.effects:
            raise Abandoned
        if any(effects) and not shadow.has_settled_operands():
            self._sizes.pin_all()
            raise Abandoned

    def raised(self, frame: FrameType) -> None:
        if (shadow := self._shadows.get(frame)) is not None:
            shadow.raised()

    def leave(self, frame: FrameType, value: Any) -> None:
        if frame in self._shadows:
            self._safely(self._leave, frame, value)

    def _leave(self, frame: FrameType, value: Any) -> None:
        shadow = self._running.pop()
        if shadow.frame is not frame or not shadow.is_up_to_date():  # greenlets take turns within a thread
            self.lose()
        name = shadow.instruction.name
        if name != "YIELD_VALUE":
            del self._shadows[frame]
        step, sources = self._step(), shadow.step.result.sources
        if not name.startswith("RETURN"):
            self.record.use(sources)
        elif step.calls(frame) and step.gives_result:
            step.result = Value(value, step.result.sources | sources)
        else:
            self.record.use(sources | self.record.opened(value))


def _runs(function: Any, code: CodeType) -> bool:
    return type(function) is FunctionType and function.__code__ is code
