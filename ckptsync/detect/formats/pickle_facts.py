"""The plain values in a pickle, found by following its stack. Nothing is imported, called or built."""

import pickletools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from ckptsync.detect.formats.errors import Malformed, PastLimit
from ckptsync.detect.formats.opcodes import UNKNOWN, Opcodes

Plain = int | float | str | bool

MAX_STACK_DEPTH: Final = 1_000_000
MAX_TEXT_MEMORY: Final = 128 << 20
"""For all of a pickle's strings together, since any of them may be referred to again."""

_MEMO_SLOT_BYTES: Final = 80
_MAX_ID_FIELDS: Final = 8
_PUTS: Final = frozenset({"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"})
_GETS: Final = frozenset({"GET", "BINGET", "LONG_BINGET"})
_MARKED: Final = frozenset(op.name for op in pickletools.opcodes if pickletools.markobject in op.stack_before)
_BOOLEANS: Final = {"NEWTRUE": True, "NEWFALSE": False}


@dataclass(frozen=True)
class Entries:
    """Plain values that were stored in one dictionary under string keys. A large dictionary comes in several."""

    values: dict[str, Plain]
    top_level: bool


@dataclass(frozen=True)
class PersistentId:
    """A reference to data outside the pickle. A class among its fields is given as its dotted name."""

    fields: tuple[object, ...]


@dataclass(frozen=True, slots=True)
class ClassName:
    dotted: str


def facts(opcodes: Opcodes) -> Iterator[Entries | PersistentId]:
    """Walks the next pickle. Containers are reported and forgotten, so memory does not grow with their number."""
    stack: list[object] = []
    marks: list[int] = []
    memo: dict[object, object] = {}
    memoized = text_memory = 0
    last_tuple: list[object] = []
    for op, argument in opcodes:
        name = op.name
        if name in _PUTS:
            if stack and isinstance(stack[-1], str | ClassName):
                memo[memoized if name == "MEMOIZE" else argument] = stack[-1]
                text_memory += _MEMO_SLOT_BYTES
            memoized += 1
        elif name in _GETS:
            stack.append(memo.get(argument, UNKNOWN))
        elif name == "MARK":
            marks.append(len(stack))
        elif not op.stack_before:
            if isinstance(argument, str):
                text_memory += sys.getsizeof(argument)
                stack.append(ClassName(argument) if name == "GLOBAL" else argument)
            elif op.stack_after:
                stack.append(_BOOLEANS.get(name, argument))
        else:
            operands = _pop_operands(op, stack, marks)
            if name in ("SETITEM", "SETITEMS"):
                if values := _plain_pairs(operands[1:]):
                    yield Entries(values, top_level=not stack and not marks)
            elif name == "TUPLE":
                last_tuple = operands[:_MAX_ID_FIELDS]
            elif name == "BINPERSID":
                yield PersistentId(tuple(f.dotted if isinstance(f, ClassName) else f for f in last_tuple))
                last_tuple = []
            if name == "STACK_GLOBAL" and all(isinstance(part, str) for part in operands):
                dotted = f"{operands[0]}.{operands[1]}"
                text_memory += sys.getsizeof(dotted)
                stack.append(ClassName(dotted))
            else:
                stack += [UNKNOWN] * len(op.stack_after)
        if len(stack) + len(marks) > MAX_STACK_DEPTH or text_memory > MAX_TEXT_MEMORY:
            raise PastLimit("the pickle would take too much memory")


def _pop_operands(op: pickletools.OpcodeInfo, stack: list[object], marks: list[int]) -> list[object]:
    if op.name not in _MARKED:
        start = len(stack) - len(op.stack_before)
    elif marks:
        start = marks.pop() - op.stack_before.index(pickletools.markobject)
    else:
        raise Malformed("a pickle opcode lacks its mark")
    if start < 0:
        raise Malformed("a pickle opcode lacks its operands")
    operands = stack[start:]
    del stack[start:]
    return operands


def _plain_pairs(items: list[object]) -> dict[str, Plain]:
    pairs = zip(items[::2], items[1::2], strict=False)
    return {key: value for key, value in pairs if isinstance(key, str) and isinstance(value, Plain)}
