"""A function's instructions, each with the depth of Python's stack before it."""

import dis
import itertools
import sys
import weakref
from types import CodeType
from typing import Any, NamedTuple

# Listed under this offset is what comes before the first instruction.
START = -1

_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
# Python does not always report these, and none of them reads anything.
_SKIPPED = frozenset({
    "COPY_FREE_VARS", "MAKE_CELL", "RETURN_GENERATOR", "RESUME", "POP_TOP", "END_FOR", "POP_ITER", "NOT_TAKEN", "NOP",
    "EXTENDED_ARG",
})  # fmt: skip


class Instruction(NamedTuple):
    name: str
    arg: int
    value: Any
    text: str
    depth: int
    # On the depth, if it does not jump.
    effect: int
    # Its own, also where it is listed under that of a prefix.
    offset: int
    # The offsets that may be reported next, unless it raises or yields.
    successors: frozenset[int]
    # Whether nothing becomes of its result, so that all that matters is whether it raises.
    is_dropped: bool = False
    # Where the part of a `try` or `with` block begins that it is in.
    block: int | None = None


def _effect(each: dis.Instruction, jump: bool) -> int:
    if each.opname == "RETURN_GENERATOR":  # the value that a generator is started with
        return 1
    if sys.version_info < (3, 12) and each.opname in ("PRECALL", "CALL"):  # which share one effect
        return 0 if each.opname == "PRECALL" else -1 - (each.arg or 0)
    return dis.stack_effect(each.opcode, each.arg, jump=jump)


def _first_reported(listed: list[dis.Instruction], start: int) -> frozenset[int]:
    end = next((index for index in range(start, len(listed)) if listed[index].opname not in _SKIPPED), len(listed))
    return frozenset(each.offset for each in listed[start : end + 1])


def _drops(each: dis.Instruction) -> bool:
    return each.opname == "POP_TOP" or (each.opname == "STORE_FAST" and each.argval == "_")


def _decode(code: CodeType) -> dict[int, Instruction]:
    listing = dis.Bytecode(code)
    listed = list(listing)
    index_of = {each.offset: index for index, each in enumerate(listed)}
    handlers = listing.exception_entries  # type: ignore[attr-defined]
    waiting = [(0, 0), *((index_of[each.target], each.depth + each.lasti + 1) for each in handlers)]
    found: dict[int, Instruction] = {}
    while waiting:
        index, depth = waiting.pop()
        if index == len(listed) or (each := listed[index]).offset in found:
            continue
        effect = _effect(each, jump=False)
        starts = [index + 1]
        if each.opcode in _JUMPS and each.argval in index_of:
            starts.append(index_of[each.argval])
            waiting.append((index_of[each.argval], depth + _effect(each, jump=True)))
        successors = frozenset().union(*[_first_reported(listed, start) for start in starts])
        is_dropped = any(map(_drops, listed[index + 1 : index + 2]))
        block = next((entry.start for entry in handlers if entry.start <= each.offset < entry.end), None)
        spelling = each.opname, each.arg or 0, each.argval, each.argrepr
        found[each.offset] = Instruction(*spelling, depth, effect, each.offset, successors, is_dropped, block)
        if not each.opname.startswith(_ENDS):
            waiting.append((index + 1, depth + effect))
    for each, following in zip(listed[-2::-1], listed[:0:-1], strict=True):
        if each.opname == "EXTENDED_ARG" and following.offset in found:
            found[each.offset] = found[following.offset]
    found[START] = Instruction("NOP", 0, None, "", 0, 0, START, _first_reported(listed, 0))
    return found


def usual_blocks(code: CodeType) -> set[int]:
    """The `block`s that can be reached without an exception."""
    decoded, seen, waiting = instructions(code), {0}, [0]
    following = dict(itertools.pairwise(each.offset for each in dis.get_instructions(code)))
    while waiting:
        now = decoded[waiting.pop()]
        targets = [now.value] if dis.opmap[now.name] in _JUMPS else []
        targets += [] if now.name.startswith(_ENDS) else [following.get(now.offset)]
        waiting += (fresh := {each for each in targets if each in decoded} - seen)
        seen |= fresh
    return {block for offset in seen if (block := decoded[offset].block) is not None}


_decoded: weakref.WeakKeyDictionary[CodeType, dict[int, Instruction]] = weakref.WeakKeyDictionary()


def instructions(code: CodeType) -> dict[int, Instruction]:
    """By offset. Equal code objects share them, so their constants may be copies."""
    return _decoded.get(code) or _decoded.setdefault(code, _decode(code))
