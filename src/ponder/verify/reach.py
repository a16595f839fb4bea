"""The user's code that a reward depends on, by which an edited one is told from the one that a run began with.

It is source text, never values: those may be counters or clocks, which differ between ranks and between starts.
Objects are told apart by `type` alone, since any other question could wake a lazy proxy.
"""

import ast
import dis
import inspect
import linecache
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ponder.verify import custom

_INSTALLED = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_LIBRARIES = [Path(folder).resolve() for folder in (*_INSTALLED, str(Path(__file__).parents[1]))]
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

Globals = dict[str, Any]


def code_of(function: custom.RewardFunction, spec: str | custom.RewardFunction) -> list[str]:
    """A reward's own source, and that of the helpers and constants that it names, in turn, outside any library."""
    reach = _Reach()
    reach.value(function)
    if isinstance(spec, str):  # the name may be bound to a call, with arguments
        path = spec.rpartition(":")[2].split(".")
        reach.name(vars(custom.module_of(spec)), path[0], tuple(path))
    function = custom.without_partials(function)
    own = function if type(function) in (FunctionType, MethodType) else type(function)
    reach.waiting.append(lambda: reach.texts.add(inspect.getsource(own)))  # even if it has been installed
    while reach.waiting:
        with suppress(Exception):  # code with no source, or an object that refuses to be looked at, still runs
            reach.waiting.pop()()
    return sorted(reach.texts) or [custom.name_of(function)]


class _Reach:
    def __init__(self) -> None:
        self.texts: set[str] = set()
        self.waiting: list[Callable[[], None]] = []
        self._seen: dict[object, Any] = {}  # which holds each value, so that no id is used twice
        self._bindings = cache(_bindings)

    def value(self, value: Any) -> None:
        self._once(id(value), partial(self._value, value))

    def name(self, space: Globals, name: str, attributes: tuple[str, ...] = ()) -> None:
        """A global. If it is a module, only the `attributes` that were mentioned beside it count."""
        if _is_users(_file(space)):
            attributes = attributes if issubclass(type(space.get(name)), ModuleType) else ()
            self._once((id(space), name, attributes), partial(self._name, space, name, attributes))

    def _once(self, key: object, work: Callable[[], None]) -> None:
        if self._seen.setdefault(key, work) is work:
            self.waiting.append(work)

    def _value(self, value: Any) -> None:
        for part in _held(value):
            self.value(part)
        if type(value) is FunctionType and _is_users(value.__code__.co_filename):
            self._follow(value.__code__, value.__globals__)
            self.name(value.__globals__, value.__code__.co_qualname)  # for its defaults and decorators
            self.texts.add(inspect.getsource(value.__code__))
        elif issubclass(type(value), type) and _is_users(_file(space := vars(sys.modules[value.__module__]))):
            self.name(space, value.__qualname__)
            for part in (*vars(value).values(), *value.__bases__):
                self.value(part)

    def _name(self, space: Globals, name: str, attributes: tuple[str, ...]) -> None:
        if callable(value := space.get(name)):
            self.value(value)
        for attribute in attributes:
            self.name(vars(value), attribute, attributes)
        bindings = self._bindings(_file(space))
        for statement, text in (*bindings.get(name, ()), *bindings.get("*", ())):
            if isinstance(statement, ast.ImportFrom):
                package = space["__package__"].rsplit(".", statement.level - 1)[0] if statement.level else ""
                if origin := sys.modules.get(".".join(filter(None, [package, statement.module]))):
                    self.name(vars(origin), next((a.name for a in statement.names if a.asname == name), name))
            else:
                self.texts.add(text)
                self._once(statement, partial(self._statement, statement, space))

    def _statement(self, statement: ast.stmt, space: Globals) -> None:
        self._follow(compile(ast.Module([statement], []), "", "exec"), space)

    def _follow(self, code: CodeType, space: Globals) -> None:
        names = code.co_names
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self.name(space, step.argval, names)
            elif isinstance(step.argval, CodeType):
                self._follow(step.argval, space)


def _held(value: Any) -> Iterator[Any]:
    """What a partial, a method, a closure, a decorator or an instance goes on to call."""
    kind = type(value)
    yield kind
    yield inspect.getattr_static(value, "__wrapped__", None)
    if issubclass(kind, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif kind is MethodType:
        yield from (value.__func__, value.__self__)
    elif kind is FunctionType:
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # which is still empty
                yield cell.cell_contents
    elif kind in (property, cached_property):
        yield value.fget if kind is property else value.func
    elif kind in (staticmethod, classmethod):
        yield value.__func__


def _bindings(file: str) -> dict[str, list[tuple[ast.stmt, str]]]:
    """For each global, the statements that make or change it, and their text. They may be under an `if` or a `try`."""
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    found: dict[str, list[tuple[ast.stmt, str]]] = defaultdict(list)
    nodes: list[Any] = [ast.parse("".join(lines))]
    for node in nodes:
        if isinstance(node, _DEFINITIONS | ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.ImportFrom):
            first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
            for name in _bound(node):
                found[name].append((node, "".join(lines[first - 1 : node.end_lineno])))
        elif not isinstance(node, ast.expr):
            nodes += ast.iter_child_nodes(node)
    return found


def _bound(statement: Any) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, ast.ImportFrom):
        return {alias.asname or alias.name for alias in statement.names}
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "update" | "append" | "extend" | "add"))):
            return {name}
        case ast.Expr():
            return set()
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}


def _file(space: Globals) -> str:
    """A notebook's cells are in a `__main__` that has no file."""
    return space.get("__file__") or ("<cell>" if space.get("__name__") == "__main__" else "")


@cache
def _is_users(file: str) -> bool:
    return bool(file) and not any(map(Path(file).resolve().is_relative_to, _LIBRARIES))
