"""All that decides a function's results, as digests of named parts, so that a refusal can name the part.

It reads the objects that this process has loaded, and follows them through the user's own code.
"""

from __future__ import annotations

import hashlib
import marshal
import re
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import resolve_name
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from amldask.errors import AmlDaskError
from amldask.manager import bytecode, contents, origin
from amldask.manager.bytecode import Attributes
from amldask.node.evaluation import attempt

SCALARS = (type(None), bool, int, float, complex, str, bytes)
#: What Python and libraries keep in a class for themselves. It follows from the rest, or has addresses.
CLASS_BOOKKEEPING = re.compile(
    r"__(dict|weakref|doc|module|firstlineno|static_attributes|slotnames|hash|signature|annotat\w+"
    r"|orig_bases|parameters|protocol_attrs|dataclass_fields|pydantic_(?!fields__)\w+)__"
    r"|_abc_impl|_value2member_map_|_hashable_values_"
)
#: What Python and IPython keep in a module.
MODULE_BOOKKEEPING = re.compile(r"__\w+__|_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython")
#: An object that makes new ones each time it is taken apart has no end.
DEEPEST = 200_000

#: Yields the values inside a value, is sent the digest of each, and returns what the value's digest covers.
Reading = Generator[Any, bytes, bytes]


@dataclass
class Fingerprint:
    #: By a name such as "self.gain" or "the global RATE".
    parts: dict[str, str] = field(default_factory=dict)
    #: The names of the parts that are code.
    code: set[str] = field(default_factory=set)
    #: For a part of `self` or of the closure, the object that holds it.
    holders: dict[str, Any] = field(default_factory=dict)


def of_function(func: Any) -> Fingerprint:
    """Of anything callable: its code, `self`, closure, defaults and globals, and the own code they reach."""
    reader = _Reader(getattr(_innermost(func), "__module__", None))
    with _explained(name_of(func)):
        reader.add_callable(func)
        return reader.finish()


def of_items(items: Iterable[Any]) -> Fingerprint:
    """Of the user's own code that the items reach. An item's value is its key in the checkpoint."""
    reader = _Reader(None)
    with _explained("the items"):
        for item in items:
            reader.digest(item)
        return reader.finish()


def of_value(value: Any) -> Fingerprint:
    """Of a value and of the user's own code that it reaches."""
    reader = _Reader(None)
    with _explained("a loader's value"):
        reader.add("the value", value)
        return reader.finish()


def name_of(func: Any) -> str:
    """What a message calls the function."""
    func = _innermost(func)
    name = getattr(func, "__qualname__", None) or getattr(func, "__name__", None)
    return name if isinstance(name, str) else type(func).__qualname__


def _innermost(func: Any) -> Any:
    while isinstance(func, partial):
        func = func.func
    return func


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AmlDaskError(
            f"A checkpoint cannot read all that {what} depends on ({error!r}). "
            'Pass checkpoint_version="1" to name the version yourself.'
        ) from error


class _Reader:
    """Digests values. The globals and classes that they refer to become parts of their own."""

    def __init__(self, home: Any) -> None:
        #: The module whose globals need no module in their names.
        self._home = home
        self._found = Fingerprint()
        #: Several things may have one name, as a property's getter and setter do.
        self._digests: dict[str, set[bytes]] = {}
        #: By id. Each entry keeps its object, so that no other gets that id.
        self._read: dict[int, tuple[Any, bytes]] = {}
        self._code: dict[int, tuple[CodeType, bytes, bytecode.Uses]] = {}
        self._classes: dict[str, list[type]] = {}
        self._followed: set[tuple[int, int]] = set()
        self._waiting: deque[Callable[[], None]] = deque()

    def finish(self) -> Fingerprint:
        while self._waiting:
            self._waiting.popleft()()
        for name, digests in self._digests.items():
            self._found.parts[name] = hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]
        return self._found

    def add(self, name: str, value: Any, holder: Any = None) -> None:
        self._digests.setdefault(name, set()).add(self.digest(value))
        if holder is not None:
            self._found.holders[name] = holder if type(value) in (*SCALARS, tuple, frozenset) else value

    def add_callable(self, func: Any) -> None:
        """Gives each argument, attribute, default and closure variable of the mapped function a name."""
        if type(func) is partial:
            self.add("the arguments of the partial", func.args)
            for name, value in func.keywords.items():
                self.add(f"the argument {name}", value)
            self.add("the order of the partial's keywords", list(func.keywords))
            self.add_callable(func.func)
        elif type(func) is MethodType and not origin.is_installed_as(func, func.__module__, name_of(func)):
            self._add_self(func.__self__)
            self.add_callable(func.__func__)
        elif type(func) is FunctionType:
            self._add_code(_full_name(func), self._compiled(func.__code__)[0])
            for name, value, holder in self._held(func):
                self.add(name, value, holder)
        else:
            self._add_self(func)

    def _add_self(self, value: Any) -> None:
        if _is_plain(value) or isinstance(value, type | ModuleType | FunctionType):
            self.add("self", value)
            return
        rest, attributes = contents.split(value)
        self.add("self", (type(value), rest))
        for name, held in attributes.items():
            self.add(f"self.{name}", held, value)

    def _add_code(self, name: str, value: Any) -> None:
        self.add(name, value)
        self._found.code.add(name)

    def digest(self, value: Any) -> bytes:
        """Keeps a stack of its own, since linked objects may nest deeper than Python's calls."""
        stack: list[tuple[Any, Reading]] = []
        depths: dict[int, int] = {}
        while True:
            answer: Any = None
            if type(value) in SCALARS:
                answer = _scalar(value)
            elif id(value) in self._read:
                answer = self._read[id(value)][1]
            elif id(value) in depths:
                answer = _hashed("cycle", b"%d" % (len(stack) - depths[id(value)]))
            elif len(stack) > DEEPEST:
                raise RecursionError(f"a {type(value).__name__} is nested without end")
            else:
                depths[id(value)] = len(stack)
                stack.append((value, self._reading(value)))
            while stack:
                outer, reading = stack[-1]
                try:
                    value = reading.send(answer)
                    break
                except StopIteration as end:
                    answer = _hashed(type(outer).__name__, end.value)
                    self._read[id(outer)] = (outer, answer)
                    del depths[id(outer)]
                    stack.pop()
            else:
                return bytes(answer)

    def _reading(self, value: Any) -> Reading:
        kind = type(value)
        if kind in (list, tuple):
            return (yield from _in_order(value))
        if kind is dict:  # In its order, which a function can see.
            return (yield from _in_order([*value, *value.values()]))
        if kind in (set, frozenset):
            digests = []
            for member in sorted(value, key=_outline):
                digests.append((yield member))
            return b"".join(sorted(digests))
        if kind is bytearray:
            return bytes(value)
        if kind is CodeType:
            return self._compiled(value)[0]
        if kind is FunctionType:
            return (yield self._function(value))
        if issubclass(kind, type):
            return (yield self._class(value))
        if issubclass(kind, ModuleType):
            if origin.is_own_module(value):  # It is passed around, so any of its names may be used.
                self._waiting.append(partial(self._add_namespace, vars(value)))
            return (yield value.__name__)
        rest, attributes = contents.split(value)
        return (yield kind, rest, sorted(attributes.items()))

    def _compiled(self, code: CodeType) -> tuple[bytes, bytecode.Uses]:
        if id(code) not in self._code:
            self._code[id(code)] = (code, bytecode.digest(code), bytecode.uses(code))
        return self._code[id(code)][1:]

    def _function(self, function: FunctionType) -> Any:
        name = _full_name(function)
        if origin.is_installed_as(function, function.__module__, function.__qualname__):
            return name
        code = None
        if origin.is_own_function(function):
            code = self._compiled(function.__code__)[0]
            if function.__code__.co_name == function.__name__ != "<lambda>":
                self._add_code(name, code)
            if function.__kwdefaults__:  # An item's key leaves these out.
                defaults = function.__kwdefaults__
                self._waiting.append(partial(self.add, f"a keyword default of {name}", defaults))
        held = [(label, value) for label, value, _ in self._held(function)]
        return name, function.__code__.co_name, code, held

    def _held(self, function: FunctionType) -> Iterator[tuple[str, Any, Any]]:
        """The name, value and holder of what the function carries. Its globals are read later."""
        code = function.__code__
        if function.__globals__.get("__name__") == "functools" and hasattr(function, "registry"):
            yield "the registered functions", function.registry, None  # Of `singledispatch`.
            return
        uses = self._compiled(code)[1]
        if origin.is_own_function(function) and (id(code), id(function.__globals__)) not in self._followed:
            self._followed.add((id(code), id(function.__globals__)))
            self._waiting.append(partial(self._add_uses, uses, function.__globals__))
        parameters = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            yield f"the default of {name}", value, None
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:  # Not assigned yet.
                continue
            yield f"the closure variable {name}", self._narrowed(value, uses.variables.get(name, ())), cell
        for name, value in sorted(vars(function).items()):
            yield f"the function's attribute {name}", value, None

    def _class(self, kind: type) -> str:
        name = _full_name(kind)
        if not origin.is_own_class(kind):
            return name
        namesakes = self._classes.setdefault(name, [])
        namesakes.append(kind)
        if len(namesakes) > 1:
            name += f" ({len(namesakes)})"
        self._waiting.append(partial(self._add_class, name, kind))
        return name

    def _add_class(self, name: str, kind: type) -> None:
        """All of it, since any method may be called on an instance, by any code."""
        members = {key: value for key, value in vars(kind).items() if not CLASS_BOOKKEEPING.fullmatch(key)}
        methods = sorted(key for key, value in members.items() if hasattr(type(value), "__get__"))
        self._add_code(f"the class {name}", (kind.__bases__, type(kind), methods))
        for key, value in members.items():
            self.add(f"{name}.{key}", value)

    def _add_uses(self, uses: bytecode.Uses, namespace: dict[str, Any]) -> None:
        for name, chains in uses.globals.items():
            self._add_global(namespace, name, chains)
        for statement in uses.imports:
            chains = uses.variables.get(statement.variable) or uses.globals.get(statement.variable) or {()}
            self._add_import(statement, namespace, chains)
        if "globals" in uses.globals or ("modules" in uses.attributes and "__name__" in uses.globals):
            self._add_namespace(namespace)
        if uses.globals.keys() & {"eval", "exec"} or uses.attributes & {"eval", "query"}:
            for name in sorted(set(re.findall(r"\w+", " ".join(uses.strings)))):
                self._add_global(namespace, name, {()})
        if (uses.globals.keys() | uses.attributes) & {"import_module", "__import__", "modules"}:
            for name in sorted(uses.strings):
                if all(map(str.isidentifier, name.split("."))):
                    below = tuple(name.split(".")[1:])
                    self._add_import(bytecode.Import(name, 0, (), below, ""), namespace, {()})

    def _add_namespace(self, namespace: Mapping[str, Any]) -> None:
        for name in sorted(namespace):
            if not MODULE_BOOKKEEPING.fullmatch(name):
                self._add_global(namespace, name, {()})

    def _add_global(self, namespace: Mapping[str, Any], name: str, chains: Iterable[Attributes]) -> None:
        if name not in namespace:  # A builtin, or one that the module's `__getattr__` gives.
            if "__getattr__" in namespace:
                self._add_global(namespace, "__getattr__", {()})
            return
        value = namespace[name]
        module = namespace.get("__name__")
        if type(value) is FunctionType and (value.__module__, value.__qualname__) == (module, name):
            self._add_code(_full_name(value), value)
        elif module in (self._home, None, *origin.SCRIPTS):
            self.add(f"the global {name}", self._narrowed(value, chains))
        else:
            self.add(f"the global {module}.{name}", self._narrowed(value, chains))

    def _narrowed(self, value: Any, chains: Iterable[Attributes]) -> Any:
        """For an own module gives its name, and reads only the attributes that the code takes from it."""
        if not issubclass(type(value), ModuleType) or not origin.is_own_module(value):
            return value
        for chain in sorted(chains):
            if not chain or chain[0] == "__dict__":
                return value
            self._waiting.append(partial(self._add_global, vars(value), chain[0], {chain[1:]}))
        return "the module", value.__name__

    def _add_import(
        self, statement: bytecode.Import, namespace: dict[str, Any], chains: Iterable[Attributes]
    ) -> None:
        """Imports an own module as the function will, so that it counts alike before and after a call."""
        try:
            name = resolve_name("." * statement.level + statement.module, namespace.get("__package__"))
        except ImportError:
            return
        loaded = sys.modules.get(name)
        spec = origin.own_spec(name) if loaded is None else None
        if not (spec or (loaded and origin.is_own_module(loaded))):
            return
        imported, module = attempt(__import__, name, None, None, statement.members)
        if imported:
            self.digest(self._narrowed(module, {statement.attributes + chain for chain in chains}))
        elif spec and spec.origin:  # It may need what only the workers have.
            with suppress(OSError, SyntaxError), open(spec.origin, "rb") as file:
                self._add_code(f"the module {name}", compile(file.read(), name, "exec", dont_inherit=True))


def _in_order(values: list[Any] | tuple[Any, ...]) -> Reading:
    if set(map(type, values)).issubset(SCALARS):
        return marshal.dumps(values, 2)  # For speed. Later versions vary with which objects are shared.
    total = hashlib.sha256()
    for value in values:
        total.update(_scalar(value) if type(value) in SCALARS else (yield value))
    return total.digest()


def _scalar(value: Any) -> bytes:
    kind = type(value)
    if kind is bytes:
        return _hashed("bytes", value)
    return _hashed(kind.__name__, (hex(value) if kind is int else ascii(value)).encode())


def _hashed(kind: str, content: bytes) -> bytes:
    return hashlib.sha256(kind.encode() + b":" + content).digest()


def _is_plain(value: Any) -> bool:
    return type(value) in (*SCALARS, list, tuple, dict, set, frozenset, bytearray)


def _outline(member: Any) -> bytes:
    """Orders a set's members without their addresses, so that cycles through it are entered alike."""
    if type(member) in SCALARS:
        return b""
    attributes = getattr(member, "__dict__", None)
    values = attributes.values() if isinstance(attributes, dict) else ()
    return b"".join(_scalar(value) for value in values if type(value) in SCALARS)


def _full_name(value: Any) -> str:
    if value.__module__ in (None, "builtins", *origin.SCRIPTS):
        return str(value.__qualname__)
    return f"{value.__module__}.{value.__qualname__}"
