"""Reports the frames and instructions that one thread runs, without disturbing debuggers and coverage tools."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Protocol


class Listener(Protocol):
    def enter(self, frame: FrameType) -> bool:
        """A frame starts or resumes. Returns whether its further events are wanted."""

    def instruction(self, frame: FrameType, offset: int) -> None: ...

    def raised(self, frame: FrameType) -> None: ...

    def leave(self, frame: FrameType, value: Any) -> None:
        """It returns, yields or unwinds."""

    def lose(self) -> None:
        """Some events cannot be reported."""


if sys.version_info >= (3, 12):
    _events = sys.monitoring.events
    _ENTERING = _events.PY_START, _events.PY_RESUME, _events.PY_THROW
    _LEAVING = _events.PY_RETURN, _events.PY_YIELD, _events.PY_UNWIND
    # Lines are not needed. But when the last tool stops watching one, Python skips the report of its first instruction.
    _WITHIN = _events.INSTRUCTION | _events.LINE | _events.PY_RETURN | _events.PY_YIELD

    class _Monitor:
        """Holds one of `sys.monitoring`'s tool numbers while any thread listens."""

        def __init__(self) -> None:
            self.lock = threading.RLock()
            self.listeners: dict[int, Listener] = {}
            self._codes: dict[int, CodeType] = {}
            self.tool: int | None = None

        def start(self) -> None:
            # The other numbers are set aside for debuggers, coverage, profilers and optimisers.
            self.tool = next((each for each in (4, 3) if sys.monitoring.get_tool(each) is None), None)
            if self.tool is not None:
                sys.monitoring.use_tool_id(self.tool, "vkfuse.jit")
                callbacks: dict[int, Callable[..., None]] = {
                    _events.INSTRUCTION: self._instruction,
                    _events.LINE: lambda *_: None,
                    _events.RAISE: self._raised,
                    **dict.fromkeys(_ENTERING, self._enter),
                    **dict.fromkeys(_LEAVING, self._leave),
                }
                for event, callback in callbacks.items():
                    sys.monitoring.register_callback(self.tool, event, callback)
                sys.monitoring.set_events(self.tool, sum(_ENTERING) | _events.RAISE | _events.PY_UNWIND)

        def stop(self) -> None:
            if self.tool is not None:
                sys.monitoring.set_events(self.tool, 0)
                while self._codes:
                    sys.monitoring.set_local_events(self.tool, self._codes.popitem()[1], 0)
                sys.monitoring.free_tool_id(self.tool)

        def forget_other_threads(self) -> None:
            """In a forked child, where they will never finish."""
            self.lock = threading.RLock()
            others = self.listeners.keys() - {threading.get_ident()}
            for thread in others:
                del self.listeners[thread]
            if others and not self.listeners:
                self.stop()

        def _enter(self, code: CodeType, *_: object) -> None:
            listener = self.listeners.get(threading.get_ident())
            if listener and listener.enter(sys._getframe(1)) and id(code) not in self._codes and self.tool:
                sys.monitoring.set_local_events(self.tool, code, _WITHIN)
                self._codes[id(code)] = code

        def _instruction(self, _: CodeType, offset: int) -> None:
            if listener := self.listeners.get(threading.get_ident()):
                listener.instruction(sys._getframe(1), offset)

        def _raised(self, *_: object) -> None:
            if listener := self.listeners.get(threading.get_ident()):
                listener.raised(sys._getframe(1))

        def _leave(self, _: CodeType, __: int, value: object) -> None:
            if listener := self.listeners.get(threading.get_ident()):
                listener.leave(sys._getframe(1), value)

    _monitor = _Monitor()
    os.register_at_fork(after_in_child=_monitor.forget_other_threads)

    @contextlib.contextmanager
    def listening(listener: Listener) -> Iterator[None]:
        thread = threading.get_ident()
        with _monitor.lock:
            if not _monitor.listeners:
                _monitor.start()
            _monitor.listeners[thread] = listener
        try:
            yield
        finally:
            with _monitor.lock:
                if _monitor.listeners.pop(thread, None) is not listener or _monitor.tool is None:
                    listener.lose()
                if not _monitor.listeners:
                    _monitor.stop()

else:

    class _Relay:
        """The trace function of a thread, which passes each event on to the one that it took the place of."""

        def __init__(self, listener: Listener) -> None:
            self.listener = listener
            self.earlier = sys.gettrace()
            self.is_cut_off = False

        def __call__(self, frame: FrameType, event: Any, arg: Any) -> Any:
            theirs = None
            if self.earlier is not None:
                theirs = self.earlier(frame, event, arg)
                if sys.gettrace() is self.earlier:  # coverage puts itself back whenever it is called
                    sys.settrace(self)
            if not self.listener.enter(frame):
                return theirs
            frame.f_trace_opcodes = True

            def trace(frame: FrameType, event: Any, arg: Any) -> Any:
                nonlocal theirs
                if event == "opcode":
                    self.is_cut_off = True  # if this raises, Python takes the trace function away
                    self.listener.instruction(frame, frame.f_lasti)
                    self.is_cut_off = False
                    return trace
                if event == "exception":
                    self.listener.raised(frame)
                elif event == "return":
                    self.listener.leave(frame, arg)
                if theirs is not None:
                    theirs = theirs(frame, event, arg) or theirs
                return trace

            return trace

    @contextlib.contextmanager
    def listening(listener: Listener) -> Iterator[None]:
        earlier = sys.gettrace()
        sys.settrace(relay := _Relay(listener))
        try:
            yield
        finally:
            if sys.gettrace() is relay or relay.is_cut_off:
                sys.settrace(earlier)
            else:  # a debugger has been started or stopped meanwhile
                listener.lose()
