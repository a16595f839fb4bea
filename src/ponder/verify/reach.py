"""The user's code that a reward depends on, by which an edited one is told from the one that a run began with.

It is source text, never values: those may be counters or clocks, which differ between ranks and between starts.
"""

import ast
import dis
import functools
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ponder.verify import custom

_INSTALLED = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_LIBRARIES = [Path(folder).resolve() for folder in (*_INSTALLED, str(Path(__file__).parents[1]))]


def code_of(spec: str | custom.RewardFunction) -> list[str]:
    """A reward's own source, and that of the helpers and constants that it names, in turn, outside any library."""
    reach = _Reach()
    function = custom.load(spec) if isinstance(spec, str) else spec
    reach.value(function)
    if isinstance(spec, str):  # the name may be bound to a call, with arguments
        path = spec.rpartition(":")[2].split(".")
        reach.name(custom.module_of(spec), path[0], set(path))
    while isinstance(function, functools.partial):
        function = function.func
    own = _source(function if inspect.isroutine(function) else type(function))
    return sorted(reach.texts | {own or custom.name_of(function)})


class _Reach:
    def __init__(self) -> None:
        self.texts: set[str] = set()
        self._values: dict[int, Any] = {}  # held, so that no id is used twice
        self._names: set[tuple[Any, ...]] = set()
        self._statements = functools.cache(_statements)

    def value(self, value: Any) -> None:
        if id(value) in self._values:
            return
        self._values[id(value)] = value
        if inspect.isfunction(value) and _is_users(value.__code__.co_filename):
            self.texts.add(_source(value))
            self._follow(value.__code__, sys.modules.get(value.__module__))
        if inspect.isclass(value) and _is_users(_file(sys.modules.get(value.__module__))):
            self.texts.add(_source(value))
            parts = [*vars(value).values(), *value.__bases__]
        else:
            parts = list(_held(value))
        for part in parts:
            self.value(part)

    def name(self, module: ModuleType | None, name: str, attributes: set[str]) -> None:
        """A global of `module`. If it is a module too, only the `attributes` that were mentioned with it count."""
        if (key := (module, name, *sorted(attributes))) in self._names or not module or not _is_users(_file(module)):
            return
        self._names.add(key)
        value = vars(module).get(name)
        if isinstance(value, ModuleType):
            for attribute in attributes:
                self.name(value, attribute, attributes)
        elif callable(value):
            self.value(value)
        for statement in self._statements(module):
            if isinstance(statement, ast.ImportFrom):
                self._follow_import(statement, module, name, attributes)
            elif name in _assigned(statement):
                self.texts.add(ast.unparse(statement))
                self._follow(compile(ast.Module([statement], []), "", "exec"), module)

    def _follow(self, code: CodeType, module: ModuleType | None) -> None:
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self.name(module, step.argval, set(code.co_names))
            elif isinstance(step.argval, CodeType):
                self._follow(step.argval, module)

    def _follow_import(self, statement: ast.ImportFrom, module: ModuleType, name: str, attributes: set[str]) -> None:
        package = (module.__package__ or "").rsplit(".", statement.level - 1)[0] if statement.level else ""
        origin = sys.modules.get(".".join(filter(None, [package, statement.module])))
        for alias in statement.names:
            if (alias.asname or alias.name) in (name, "*"):
                self.name(origin, name if alias.name == "*" else alias.name, attributes)


def _held(value: Any) -> Iterator[Any]:
    """What a partial, a method, a closure, a decorator or an instance goes on to call."""
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif inspect.isfunction(value):
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # which is still empty
                yield cell.cell_contents
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    else:
        yield type(value)
    yield inspect.getattr_static(value, "__wrapped__", None)


def _statements(module: ModuleType) -> list[ast.stmt]:
    """A module's assignments and imports, with those under an `if`, a `try` or a `with`."""

    def within(node: ast.AST) -> Iterator[ast.stmt]:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.ImportFrom):
            yield node
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            for child in ast.iter_child_nodes(node):
                yield from within(child)

    with suppress(SyntaxError):  # it is being edited while the job runs
        return list(within(ast.parse(_source(module))))
    return []


def _assigned(statement: Any) -> set[str]:
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}


def _source(code: Any) -> str:
    with suppress(OSError, TypeError, SyntaxError):  # typed at a prompt, or compiled
        return inspect.getsource(code)
    return ""


def _file(module: ModuleType | None) -> str | None:
    """A notebook's cells are in a `__main__` that has no file."""
    return getattr(module, "__file__", None) or ("cell" if module is sys.modules["__main__"] else None)


def _is_users(file: str | None) -> bool:
    return bool(file) and not any(map(Path(str(file)).resolve().is_relative_to, _LIBRARIES))
