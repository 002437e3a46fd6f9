"""Reads loaded code: what it does, wherever its lines are, and which names and imports it uses."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from amldask.manager import identity

#: These only keep line numbers or widen the next instruction.
PADDING = ("NOP", "EXTENDED_ARG")
#: The other flags say where the code was compiled, or that it has a docstring.
FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)
#: Each half of an instruction that does two things, as Python has them from 3.13.
HALF = re.compile(r"(?:LOAD|STORE)_FAST")

#: The attributes that are read from a name, one after the other: ("b", "c") for `a.b.c`.
Attributes = tuple[str, ...]


class Instruction(NamedTuple):
    operation: str
    argument: Any


class Import(NamedTuple):
    """An import that binds `variable` to `attributes` of what `__import__` returns."""

    module: str
    level: int
    members: tuple[str, ...]
    attributes: Attributes
    variable: str


@dataclass
class Uses:
    """What some code and the code nested in it refer to."""

    globals: dict[str, set[Attributes]] = field(default_factory=dict)
    variables: dict[str, set[Attributes]] = field(default_factory=dict)
    imports: list[Import] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)


def digest(code: CodeType) -> bytes:
    """Covers the parameters and instructions, but no file name, line number or docstring."""
    steps: list[tuple[str, Any]] = []
    for operation, argument in _steps(code):
        if (operation, argument) == ("STORE_NAME", "__firstlineno__"):  # In the body of a nested class.
            steps.pop()
        elif isinstance(argument, CodeType):
            steps.append((operation, digest(argument)))
        else:
            steps.append((operation, argument))
    places = _places(code)
    handlers = [
        (places[entry.start], places[entry.end], places[entry.target], entry.depth)
        for entry in getattr(dis.Bytecode(code), "exception_entries", ())
    ]
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
    return identity.digest((counts, code.co_varnames, code.co_flags & FLAGS, steps, handlers))


def uses(code: CodeType) -> Uses:
    """Lists the names that the code reads, with their attributes, and the imports in its body."""
    found = Uses()
    waiting = [code]
    while waiting:
        steps = list(_steps(waiting.pop()))
        for index, (operation, argument) in enumerate(steps):
            if isinstance(argument, CodeType):
                waiting.append(argument)
            elif operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                found.globals.setdefault(argument, set()).add(_attributes(steps, index + 1))
            elif operation.startswith("LOAD_FAST") or operation.endswith("DEREF"):
                is_captured = operation.startswith("LOAD_FAST") and argument in _cells(code)
                if operation.startswith("LOAD") and not is_captured:
                    found.variables.setdefault(argument, set()).add(_attributes(steps, index + 1))
            elif operation == "IMPORT_NAME":
                found.imports += _imports(steps, index)
            elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
                found.attributes.add(argument)
            elif operation.endswith("CONST") and isinstance(argument, str):
                found.strings.add(argument)
    return found


def _cells(code: CodeType) -> tuple[str, ...]:
    """The variables shared with nested code. From Python 3.13, LOAD_FAST of one only hands it on."""
    return code.co_cellvars + code.co_freevars


def _steps(code: CodeType) -> Iterator[Instruction]:
    """The instructions, with values in place of indices into the code's tables."""
    places = _places(code)
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        if operation in PADDING:
            continue
        if instruction.opcode in dis.hasconst:
            yield Instruction(operation, code.co_consts[instruction.arg or 0])
        elif instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            yield Instruction(operation, places[instruction.argval])
        elif len(halves := HALF.findall(operation)) == 2:
            yield from map(Instruction, halves, instruction.argval)
        elif instruction.opcode in (*dis.hasname, *dis.haslocal, *dis.hasfree):
            yield Instruction(operation, instruction.argval)
        else:
            yield Instruction(operation, instruction.arg)


def _places(code: CodeType) -> list[int]:
    """For each offset in the code, how many instructions that are not padding start before it."""
    starts = {found.offset for found in dis.get_instructions(code) if found.opname not in PADDING}
    places = [0]
    for offset in range(len(code.co_code)):
        places.append(places[-1] + (offset in starts))
    return places


def _attributes(steps: list[Instruction], start: int) -> Attributes:
    end = start
    while end < len(steps) and steps[end].operation in ("LOAD_ATTR", "LOAD_METHOD"):
        end += 1
    return tuple(step.argument for step in steps[start:end])


def _imports(steps: list[Instruction], start: int) -> Iterator[Import]:
    """One for each variable that the import statement at this step binds."""
    module = steps[start].argument
    level = steps[start - 2].argument
    members = steps[start - 1].argument
    members = members if isinstance(members, tuple) else ()
    unbound = len(members) or 1
    attributes: Attributes = ()
    for operation, argument in steps[start + 1 :]:
        if operation == "IMPORT_FROM":
            attributes += (argument,)
        elif operation.startswith("STORE"):
            yield Import(module, level, members, attributes, argument)
            attributes = ()
            unbound -= 1
            if not unbound:
                return
