"""One frame of the user's code, repeated on a stack whose entries know their sources.

Python does not show its own stack. So an instruction's result is known here only if it can be found without running
anything, and is otherwise UNKNOWN until the function loads it from a variable.
"""

import ctypes
import importlib.util
import operator
import sys
from collections.abc import Callable, Mapping
from types import BuiltinMethodType, CodeType, FrameType, MethodType
from typing import Any

from vkfuse._jit.reads.attributes import UNKNOWN
from vkfuse._jit.reads.bytecode import START, Instruction, instructions
from vkfuse._jit.reads.calls import Calls, Step, Value, is_key, sources_of
from vkfuse._jit.reads.objects import CONTAINERS, MISSING, NAMESPACES, is_a, is_plain
from vkfuse._jit.reads.places import NO_SOURCES, Sources, unrepeatables

# What stands beside a callable that takes no `self`.
_NULL = Value(object())
_NOTHING = Value()
# Enough to work out indices and names.
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
}  # fmt: skip


class Shadow:
    def __init__(self, frame: FrameType, calls: Calls, call: Step) -> None:
        self.frame = frame
        self.calls = calls
        self.record = calls.record
        self.step = Step()
        self._instructions = instructions(frame.f_code)
        self.instruction = self._instructions[START]
        self._stack: list[Value] = []
        self._operands: list[Value] = []
        self._function = call.function
        self._variables = dict(call.parameters)
        self._keyword_names: tuple[str, ...] = ()
        self._offset = START
        self._may_jump = False
        for name in frame.f_code.co_cellvars:  # inner functions read them unseen
            self.record.use(self._variables.pop(name, ()))

    def locals(self) -> Mapping[str, Any]:
        found = self.frame.f_locals
        if sys.version_info < (3, 12) and (self.frame.f_code.co_freevars or self.frame.f_code.co_cellvars):
            # Python would write this copy back when the trace function returns, over what other threads have stored.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), 0)
        return found

    def advance(self, offset: int) -> None:
        """The instruction at `offset` is about to run, so the last one is over."""
        now, last = self._instructions[offset], self.instruction
        is_after_prefix, self._offset = now is last and offset > self._offset, offset
        if is_after_prefix:
            return
        if not (self._may_jump or offset in last.successors):  # an instruction has not been reported
            self.record.give_up()
        self._may_jump = now.name in ("RERAISE", "YIELD_VALUE", "END_ASYNC_FOR", "CLEANUP_THROW", "RETURN_GENERATOR")
        if self.step.unless_python:
            self.calls.used(self.step.unless_python, deeply=True)
        result = self.step.result if self.step.finish is None else self.step.finish()
        if last.is_dropped and not (self.step.function or self.step.is_quiet or unrepeatables(result.sources)):
            self.record.use(result.sources)
        self._stack += [result] * (now.depth - len(self._stack))
        del self._stack[now.depth :]
        self.instruction, self.step, self._operands = now, Step(), []
        self.step = _handler(now.name)(self, now) or self.step

    def raised(self) -> None:
        """Whether it does depends on all that the instruction was given."""
        self.record.use(self.step.result.sources)
        if self.step.asks_unknown_for is not None:
            self.record.use(self.calls.presence(self.step.asks_unknown_for))
        self.step, self._may_jump = Step(), True

    def is_up_to_date(self) -> bool:
        """Python may stop reporting a frame's instructions when a debugger starts."""
        return self._may_jump or self.instruction.offset == self.frame.f_lasti

    def _pop(self, count: int) -> list[Value]:
        start = max(0, len(self._stack) - count)
        self._stack, popped = self._stack[:start], self._stack[start:]
        self._operands += (operands := [_NOTHING] * (count - len(popped)) + popped)
        return operands

    def has_settled_operands(self) -> bool:
        """Whether all that the instruction takes is known, and was found outside or holds nothing but plain values."""
        values = [each.value for each in self._operands if each is not _NULL]
        values = [each.__self__ if type(each) in (BuiltinMethodType, MethodType) else each for each in values]
        return all(is_plain(each) or is_a(each, NAMESPACES) or self.record.place_of(each) for each in values)

    def _other(self, now: Instruction) -> Step:
        """Right for any instruction that takes its operands off the stack and changes none of them."""
        return self.calls.derived(self._pop(max(1, 1 - now.effect)))

    def _nothing(self, now: Instruction) -> None:
        pass

    def _uses_top(self, now: Instruction) -> Step:
        return self.calls.used(self._pop(max(1, -now.effect)))

    def _uses_operands(self, now: Instruction) -> Step:
        return self.calls.used(self._pop(max(1, 1 - now.effect)))

    def _push_null(self, now: Instruction) -> None:
        self._stack.append(_NULL)

    def _copy(self, now: Instruction) -> None:
        self._stack.append(self._stack[-now.arg])

    def _swap(self, now: Instruction) -> None:
        self._stack[-1], self._stack[-now.arg] = self._stack[-now.arg], self._stack[-1]

    def _load_const(self, now: Instruction) -> None:
        if type(now.value) is CodeType:
            self.record.makes_function(self.frame.f_code.co_consts[now.arg])
        self._stack.append(Value(now.value))

    def _variable(self, name: str) -> Value:
        value, sources = self.locals().get(name, UNKNOWN), self._variables.get(name, NO_SOURCES)
        if name in self.frame.f_code.co_freevars:
            sources = self.record.free_variable(name, value, self._function)
        return Value(value, sources if (place := self.record.place_of(value)) is None else sources | {place})

    def _load_variables(self, now: Instruction) -> None:
        self._stack += map(self._variable, now.value if type(now.value) is tuple else [now.value])

    def _load_cell_or_variable(self, now: Instruction) -> None:
        """Since Python 3.13, this loads the cell itself for a closure."""
        code = self.frame.f_code
        if type(now.value) is str and now.value in code.co_freevars:
            self._stack.append(_NOTHING)
        else:
            self._load_variables(now)

    def _store_variables(self, now: Instruction) -> None:
        for name in now.value if type(now.value) is tuple else [now.value]:
            self._variables[name] = self.calls.passed(*self._pop(1))

    def _store_and_load(self, now: Instruction) -> Step:
        target, loaded = now.value
        self._variables[target] = self.calls.passed(*self._pop(1))
        return Step(finish=lambda: self._variable(loaded))

    def _store_cell(self, now: Instruction) -> None:
        (stored,) = self._pop(1)
        is_free = now.value in self.frame.f_code.co_freevars
        cells = self.record.cells(now.value, self.locals().get(now.value, MISSING), self._function) if is_free else []
        if len({id(cell) for cell, _, _ in cells}) == 1:
            self.record.store(cells[0][0], None, self.calls.passed(stored))
        else:
            self.record.use(self.calls.passed(stored))

    def _global(self, name: str) -> Value:
        value, sources = self.record.item(self.record.root(self.frame.f_globals), name)
        if value is MISSING:
            value, more = self.record.item(self.record.root(self.frame.f_builtins), name)
            sources |= more
        if value is MISSING:
            self.record.use(sources)
        return Value(UNKNOWN if value is MISSING else value, sources)

    def _load_global(self, now: Instruction) -> None:
        self._stack += [*[_NULL] * (now.effect - 1), self._global(now.value)]

    def _load_name(self, now: Instruction) -> None:
        """In the body of a class, or under `eval`."""
        is_local = self.frame.f_locals is not self.frame.f_globals and now.value in self.frame.f_locals
        self._stack.append(self._variable(now.value) if is_local else self._global(now.value))

    def _store_global(self, now: Instruction) -> None:
        self.record.store(self.frame.f_globals, now.value, self.calls.consumed(self._pop(-now.effect)))

    def _import(self, now: Instruction) -> Step:
        level, names = self._pop(2)

        def module() -> Value:
            name = importlib.util.resolve_name("." * level.value + now.value, self.frame.f_globals.get("__package__"))
            return self.calls.module(Value(name if names.value else name.partition(".")[0]))

        return Step(finish=module, is_quiet=True)

    def _import_from(self, now: Instruction) -> Step:
        return self.calls.attribute(self._stack[-1], now.value)

    def _load_attribute(self, now: Instruction) -> Step:
        (owner,) = self._pop(1)
        self._stack += [_NULL] * now.effect
        step = self.calls.attribute(owner, now.value)
        if now.value == "__class__":
            step.result = Value(
                step.result.value, step.result.sources | self.calls.stand_ins.asked_type(owner.value, id)
            )
        return step

    def _load_super_attribute(self, now: Instruction) -> Step:
        callee, *args = self._pop(3)
        self._stack += [_NULL] * (now.effect + 2)
        return self.calls.attribute(self.calls.call(callee, args).result, now.value)

    def _store_attribute(self, now: Instruction) -> Step:
        *new, owner = self._pop(-now.effect)
        return self.calls.set_attribute(owner, Value(now.value), new[0] if new else _NOTHING, is_raw=not new)

    def _load_item(self, now: Instruction) -> Step:
        return self.calls.item(*self._pop(2))

    def _store_item(self, now: Instruction) -> Step:
        new, owner, key = self._pop(3)
        return self.calls.set_item(owner, key, new)

    def _change_items(self, now: Instruction) -> Step:
        operands = self._pop(-now.effect)
        return self.calls.change(operands.pop(now.name == "STORE_SLICE"), operands)

    def _binary(self, now: Instruction) -> Step:
        if now.text == "[]":
            return self._load_item(now)
        left, right = operands = self._pop(2)
        a, b, symbol = left.value, right.value, now.text.removesuffix("=")
        if symbol != now.text and not (is_plain(a) or type(a) is tuple):  # in place
            if not is_a(a, CONTAINERS) or symbol not in "+|":
                return self.calls.used(operands)
            self.calls.change(left, [right])
            return Step(left)
        if symbol in _ARITHMETIC:
            return self.calls.worked_out(_ARITHMETIC[symbol], operands)
        if symbol == "|" and all(is_a(each, (type, tuple)) for each in (a, b)):
            return Step(Value((a, b), self.calls.consumed(operands)))
        return self.calls.derived(operands)

    def _is(self, now: Instruction) -> Step:
        return self.calls.identity_test(*self._pop(2))

    def _contains(self, now: Instruction) -> Step:
        key, owner = operands = self._pop(2)
        if type(owner.value) is not dict or not is_key(owner.value, key.value):
            return self.calls.derived(operands)
        return Step(Value(UNKNOWN, self.calls.item(owner, key).result.sources))

    def _truth(self, now: Instruction) -> Step:
        return self.calls.length(*self._pop(1))

    def _branch(self, now: Instruction) -> Step:
        """Some leave the value on the stack if they jump."""
        (tested,) = self._pop(1)
        self.record.use(self.calls.type_of(tested) if "NONE" in now.name else self.calls.length(tested).result.sources)
        return Step(tested)

    def _build(self, now: Instruction) -> Step:
        items = self._pop(1 - now.effect)
        values, value = [each.value for each in items], UNKNOWN
        if now.name in ("BUILD_TUPLE", "BUILD_LIST"):
            value = tuple(values) if now.name == "BUILD_TUPLE" else values
        elif now.name == "BUILD_SLICE":
            value = slice(*values)
        elif now.name == "BUILD_STRING" and all(type(each) is str for each in values):
            value = "".join(values)
        return Step(Value(value, self._packed(items)))

    def _packed(self, items: list[Value]) -> Sources:
        return sources_of(items).union(*[self.record.opened(each.value) for each in items])

    def _add_to_built(self, now: Instruction) -> None:
        items = self._pop(-now.effect)
        sources = self._packed(items) if now.name.endswith(("ADD", "APPEND")) else self.calls.consumed(items)
        self.record.use(sources)
        self._stack[-now.arg] = Value(UNKNOWN, self._stack[-now.arg].sources)

    def _format(self, now: Instruction) -> Step:
        operands = self._pop(1 - now.effect)
        return self.calls.derived(operands) if now.arg & 3 else self.calls.worked_out(format, operands)  # as for `!r`

    def _match_class(self, now: Instruction) -> Step:
        subject, kind, _ = operands = self._pop(3)
        self.record.use(self.calls.instance_test(subject, kind))
        return self.calls.used(operands, deeply=True)

    def _keywords(self, now: Instruction) -> None:
        self._keyword_names = self.frame.f_code.co_consts[now.arg]

    def _call(self, now: Instruction) -> Step:
        operands = [each for each in self._pop(1 - now.effect) if each is not _NULL]
        names, self._keyword_names = operands.pop().value if now.name == "CALL_KW" else self._keyword_names, ()
        callee, *args = operands
        keywords = dict(zip(names, args[len(args) - len(names) :], strict=True))
        del args[len(args) - len(names) :]
        if callee.value is super and not args and self.frame.f_code.co_argcount:
            args = [self._variable("__class__"), self._variable(self.frame.f_code.co_varnames[0])]
        elif any(callee.value is each for each in (locals, eval, exec)) or (callee.value is vars and not args):
            self.calls.used(map(self._variable, list(self.locals())))
        return self.calls.call(callee, args, keywords, self.frame)

    def _call_unpacked(self, now: Instruction) -> Step:
        callee, *packed = [each for each in self._pop(1 - now.effect) if each is not _NULL]
        sources, items = self.calls.consumed(packed), packed[0].value
        args = [Value(each, sources) for each in items] if type(items) in (tuple, list) else []
        # What is not known of the arguments goes under a name that no parameter has.
        is_whole = len(packed) == 1 and type(items) in (tuple, list)
        return self.calls.call(callee, args, {} if is_whole else {"*": Value(UNKNOWN, sources)}, self.frame)

    def _return(self, now: Instruction) -> Step:
        return Step(self._pop(1)[0])

    def _yield(self, now: Instruction) -> Step:
        self.record.use(self._packed(self._pop(1)))
        return Step()


_HANDLERS: dict[Callable[[Shadow, Instruction], Step | None], str] = {
    Shadow._nothing: """
        NOP RESUME PRECALL MAKE_CELL COPY_FREE_VARS POP_TOP POP_ITER END_FOR NOT_TAKEN FOR_ITER DELETE_FAST POP_EXCEPT
        JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT RETURN_CONST RETURN_GENERATOR LOAD_CLOSURE
        LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS LOAD_COMMON_CONSTANT""",
    Shadow._uses_top: "STORE_NAME RAISE_VARARGS GET_ITER GET_YIELD_FROM_ITER GET_AWAITABLE GET_AITER",
    Shadow._uses_operands: "BEFORE_WITH LOAD_SPECIAL MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE SEND",
    Shadow._push_null: "PUSH_NULL",
    Shadow._copy: "COPY",
    Shadow._swap: "SWAP",
    Shadow._load_const: "LOAD_CONST LOAD_SMALL_INT",
    Shadow._load_variables: "LOAD_DEREF LOAD_CLASSDEREF",
    Shadow._load_cell_or_variable: """
        LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW LOAD_FAST_LOAD_FAST
        LOAD_FAST_BORROW_LOAD_FAST_BORROW""",
    Shadow._store_variables: "STORE_FAST STORE_FAST_STORE_FAST",
    Shadow._store_and_load: "STORE_FAST_LOAD_FAST",
    Shadow._store_cell: "STORE_DEREF",
    Shadow._load_global: "LOAD_GLOBAL",
    Shadow._load_name: "LOAD_NAME",
    Shadow._store_global: "STORE_GLOBAL DELETE_GLOBAL",
    Shadow._import: "IMPORT_NAME",
    Shadow._import_from: "IMPORT_FROM",
    Shadow._load_attribute: "LOAD_ATTR LOAD_METHOD",
    Shadow._load_super_attribute: "LOAD_SUPER_ATTR",
    Shadow._store_attribute: "STORE_ATTR DELETE_ATTR",
    Shadow._load_item: "BINARY_SUBSCR",
    Shadow._store_item: "STORE_SUBSCR",
    Shadow._change_items: "STORE_SLICE DELETE_SUBSCR",
    Shadow._binary: "BINARY_OP",
    Shadow._is: "IS_OP",
    Shadow._contains: "CONTAINS_OP",
    Shadow._truth: "TO_BOOL UNARY_NOT",
    Shadow._add_to_built: "LIST_APPEND LIST_EXTEND SET_ADD SET_UPDATE MAP_ADD DICT_UPDATE DICT_MERGE",
    Shadow._format: "FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC",
    Shadow._match_class: "MATCH_CLASS",
    Shadow._keywords: "KW_NAMES",
    Shadow._call: "CALL CALL_KW",
    Shadow._call_unpacked: "CALL_FUNCTION_EX",
    Shadow._return: "RETURN_VALUE",
    Shadow._yield: "YIELD_VALUE",
}
_BY_NAME = {name: handler for handler, names in _HANDLERS.items() for name in names.split()}


def _handler(name: str) -> Callable[[Shadow, Instruction], Step | None]:
    if name not in _BY_NAME:
        _BY_NAME[name] = Shadow._branch if "JUMP" in name else Shadow._build if "BUILD_" in name else Shadow._other
    return _BY_NAME[name]
