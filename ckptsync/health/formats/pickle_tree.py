"""A pickle as a tree of plain containers, built from its opcodes. What it would call is only written down."""

import pickletools
from dataclasses import dataclass, field
from typing import Final

from ckptsync.detect.formats import Malformed, PastLimit
from ckptsync.detect.formats.opcodes import UNKNOWN, Opcodes
from ckptsync.detect.formats.pickle_facts import ClassName

MAX_OBJECTS: Final = 2_000_000
"""A tensor takes about 20. A long string counts as several."""
_BYTES_AN_OBJECT: Final = 64
_PLAIN_ITEMS_KEPT: Final = 64

_PUTS: Final = frozenset({"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"})
_GETS: Final = frozenset({"GET", "BINGET", "LONG_BINGET"})
_TUPLES: Final = frozenset({"EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"})
_CONTAINERS: Final = frozenset({"EMPTY_DICT", "EMPTY_LIST", "EMPTY_SET"})
_CALLS: Final = frozenset({"REDUCE", "NEWOBJ", "NEWOBJ_EX"})
_CONSTANTS: Final = {"NEWTRUE": True, "NEWFALSE": False, "NONE": None}
# For each opcode: whether its operands reach back to a mark, and how many lie below that, or below the top.
_OPERANDS: Final = {
    op.name: (True, op.stack_before.index(pickletools.markobject))
    if pickletools.markobject in op.stack_before
    else (False, len(op.stack_before))
    for op in pickletools.opcodes
}


@dataclass(eq=False, slots=True)
class Thing:
    """A dictionary, a list, or the result of a call."""

    called: str = ""
    arguments: tuple[object, ...] = ()
    items: list[tuple[object, object]] = field(default_factory=list)
    """A list's keys are its indexes. Only the first few of its numbers and strings are kept."""
    length: int = 0
    state: object = None


@dataclass(eq=False, slots=True)
class Reference:
    """To data outside the pickle."""

    fields: object


def build(opcodes: Opcodes) -> object:
    """The next pickle."""
    stack: list[object] = []
    marks: list[int] = []
    memo: dict[object, object] = {}
    kept = 0
    for op, argument in opcodes:
        name = op.name
        if name in _PUTS:
            memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1] if stack else None
        elif name in _GETS:
            stack.append(memo.get(argument, UNKNOWN))
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _CONTAINERS:
            stack.append(Thing())
            kept += 1
        elif not op.stack_before and name not in _TUPLES:
            if isinstance(argument, str):
                kept += len(argument) // _BYTES_AN_OBJECT
                stack.append(ClassName(argument) if name == "GLOBAL" else argument)
            elif op.stack_after:
                stack.append(_CONSTANTS.get(name, argument))
        else:
            kept += _apply(op, _pop(name, stack, marks), stack)
        if kept + len(memo) + len(stack) + len(marks) > MAX_OBJECTS:
            raise PastLimit("the pickle would take too much memory")
    if not stack:
        raise Malformed("the pickle is empty")
    return stack[-1]


def _pop(name: str, stack: list[object], marks: list[int]) -> list[object]:
    is_marked, count = _OPERANDS[name]
    start = ((marks.pop() if marks else -1) if is_marked else len(stack)) - count
    if not 0 <= start <= len(stack) - count:
        raise Malformed("a pickle opcode lacks its operands")
    operands = stack[start:]
    del stack[start:]
    return operands


def _apply(op: pickletools.OpcodeInfo, operands: list[object], stack: list[object]) -> int:
    """Gives the number of objects that are kept for it."""
    name, first = op.name, operands[0] if operands else None
    if name in _TUPLES:
        stack.append(tuple(operands))
        return 1 + len(operands) // 8
    if name in ("SETITEM", "SETITEMS", "APPEND", "APPENDS", "BUILD") and isinstance(first, Thing):
        stack.append(first)
        return _fill(name, first, operands[1:])
    if name in _CALLS:
        called = first.dotted if isinstance(first, ClassName) else "?"
        stack.append(Thing(called, operands[1] if isinstance(operands[1], tuple) else ()))
    elif name == "BINPERSID":
        stack.append(Reference(first))
    elif name == "STACK_GLOBAL" and isinstance(first, str) and isinstance(operands[1], str):
        stack.append(ClassName(f"{first[:_BYTES_AN_OBJECT]}.{operands[1][:_BYTES_AN_OBJECT]}"))
    elif name in ("DICT", "LIST", "OBJ", "INST"):
        raise Malformed("a pickle of a protocol before 2")
    else:
        stack += [UNKNOWN] * len(op.stack_after)
    return 1


def _fill(name: str, thing: Thing, given: list[object]) -> int:
    before = len(thing.items)
    if name == "BUILD":
        thing.state = given[0]
    elif name.startswith("SET"):
        thing.items += zip(given[::2], given[1::2], strict=False)
    else:
        # A sampler's order of ten million indexes says nothing of health.
        thing.items += (
            (index, item)
            for index, item in enumerate(given, thing.length)
            if index < _PLAIN_ITEMS_KEPT or isinstance(item, Thing | Reference | tuple)
        )
        thing.length += len(given)
    return len(thing.items) - before
