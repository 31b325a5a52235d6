"""Catches a loop that updates a plain variable, while the State keeps its first value."""

import ast
import dataclasses
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ..._util import source
from ..adapters.objects import ATOMS, is_stateful
from ..errors import StateError

_UNBOUND = object()


@dataclasses.dataclass
class _Suspect:
    keyword: str
    #: A name, or a name with attributes, as `self.step`.
    variable: str
    first: Any
    #: The script copies it into the State, and never back.
    is_only_written: bool = False


class Variables:
    """The variables that `frame` gave to State, and that a loop of the script assigns to."""

    def __init__(self, frame: FrameType, given: dict[str, Any]) -> None:
        self._code, self._globals = frame.f_code, frame.f_globals
        self._suspects: list[_Suspect] = []
        script = _Script(frame)
        for keyword, value in given.items():
            if is_stateful(value):
                continue
            for variable in script.variables_for(keyword):
                is_written = keyword in script.written
                if is_written and not script.forgets_to_read(keyword, variable):
                    continue
                first = self._read(variable, frame) if script.updates(variable) else _UNBOUND
                if first is value or (script.passes(keyword, variable) and first is not _UNBOUND):
                    self._suspects.append(_Suspect(keyword, variable, first, is_written))

    def assigned(self, keyword: str) -> None:
        self._suspects = [
            suspect
            for suspect in self._suspects
            if suspect.keyword != keyword or suspect.is_only_written
        ]

    def check(self, values: dict[str, Any]) -> None:
        if not self._suspects:
            return
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        frame = next((frame for frame in frames if frame.f_code is self._code), None)
        stale = []
        for suspect in self._suspects:
            now = self._read(suspect.variable, frame)
            is_kept = not suspect.is_only_written and _holds(values.get(suspect.keyword), now)
            if now is not _UNBOUND and not is_kept and not _is_same(now, suspect.first):
                stale.append(suspect)
        if stale:
            raise StateError(_advice(stale))

    def _read(self, variable: str, frame: FrameType | None) -> Any:
        name, *attributes = variable.split(".")
        code = self._code
        if name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            value = frame.f_locals.get(name, _UNBOUND) if frame else _UNBOUND
        else:
            value = self._globals.get(name, _UNBOUND)
        for attribute in attributes:
            value = inspect.getattr_static(value, attribute, _UNBOUND)
        return value


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in ATOMS and type(one) is type(other) and one == other)


def _holds(kept: Any, value: Any) -> bool:
    inner = kept.values() if type(kept) is dict else kept if type(kept) in (list, tuple) else ()
    return _is_same(kept, value) or any(_is_same(item, value) for item in inner)


def _advice(stale: list[_Suspect]) -> str:
    groups: dict[str, list[str]] = {}
    for suspect in stale:
        groups.setdefault(suspect.keyword, []).append(suspect.variable)
    pairs = [(f"state.{keyword}", ", ".join(names)) for keyword, names in groups.items()]
    return (
        f"the loop assigns to {', '.join(names for _, names in pairs)}, and a resume would set "
        "that back to its first value: State cannot follow a plain variable. Write "
        f"{', '.join(kept for kept, _ in pairs)} in its place. Or write "
        f"`{'; '.join(f'{names} = {kept}' for kept, names in pairs)}` after State(), and "
        f"`{'; '.join(f'{kept} = {names}' for kept, names in pairs)}` before commit()."
    )


class _Script:
    """The file that calls State."""

    def __init__(self, frame: FrameType) -> None:
        self._file, self._line = frame.f_code.co_filename, frame.f_lineno
        root = source.tree(self._file)
        self._nodes = list(ast.walk(root)) if root else []
        self._passed: dict[str, list[str]] = {}
        self._state = None
        for node in self._nodes:
            if isinstance(node, ast.Assign) and self._is_the_call(node.value):
                self._state = _dotted(node.targets[0])
            elif isinstance(node, ast.Call) and self._is_the_call(node):
                self._passed = {
                    word.arg: list(_variables(word.value)) for word in node.keywords if word.arg
                }
        self._attributes = [node for node in self._nodes if isinstance(node, ast.Attribute)]
        #: Attributes of the State that the file assigns to, under whichever name it has there.
        self.written = {
            node.attr
            for node in self._attributes
            if isinstance(node.ctx, ast.Store)
            and _dotted(node) not in self._passed.get(node.attr, ())
        }

    def _is_the_call(self, node: ast.expr) -> bool:
        is_here = isinstance(node, ast.Call) and source.spans(node, node, self._line)
        return is_here and ast.unparse(node.func).endswith("State")  # type: ignore[attr-defined]

    def variables_for(self, keyword: str) -> list[str]:
        return self._passed.get(keyword) or [keyword]

    def passes(self, keyword: str, variable: str) -> bool:
        return variable in self._passed.get(keyword, ())

    def updates(self, variable: str) -> bool:
        """Whether a loop, or a function that one may call, assigns to it."""
        if not self._nodes:
            return True
        for node in self._nodes:
            if isinstance(node, ast.Global | ast.Nonlocal) and variable in node.names:
                return True
            if isinstance(node, ast.AugAssign) and _dotted(node.target) == variable:
                return True
            if isinstance(node, source.Loop) and ("." in variable or node.lineno > self._line):
                stores = (
                    part for part in ast.walk(node) if type(getattr(part, "ctx", 0)) is ast.Store
                )
                if variable in map(_dotted, stores):
                    return True
        return False

    def forgets_to_read(self, keyword: str, variable: str) -> bool:
        """Whether the variable is a counter, and nothing can ever read its copy in the State."""
        counted = [_dotted(node.target) for node in self._nodes if isinstance(node, ast.AugAssign)]
        if self._state is None or variable not in counted or f"{self._state}.{keyword}" in counted:
            return False
        loaded = [
            _dotted(node) for node in self._nodes if type(getattr(node, "ctx", 0)) is ast.Load
        ]
        owners = [_dotted(node.value) for node in self._attributes]
        is_passed_on = "." in self._state or loaded.count(self._state) > owners.count(self._state)
        return not is_passed_on and f"{self._state}.{keyword}" not in loaded


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _variables(node: ast.expr) -> Iterator[str]:
    if name := _dotted(node):
        yield name
    elif isinstance(node, ast.Tuple | ast.List | ast.Dict):
        for item in node.values if isinstance(node, ast.Dict) else node.elts:
            yield from _variables(item)
