"""Finds the tensors and arrays that the script's variables lead to.

Asking the collector for all objects would hold ``Fault`` back for tens of milliseconds.
"""

import sys
import traceback
from collections import deque
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

#: Bounds on the search, beyond modules and optimizers. A longer container is likely a dataset.
_MOST_OBJECTS = 5000
_LONGEST = 2000
_DEEPEST = 5

_LEAVES = (str, bytes, int, float, type(None), type, ModuleType, FunctionType)


def _variables() -> list[Any]:
    """The outermost frames come first, since they are the script's own."""
    found = list(vars(sys.modules["__main__"]).values())
    libraries = (sys.prefix + "/lib", sys.base_prefix + "/lib", "<frozen")
    for innermost in sys._current_frames().values():
        for frame, _ in reversed(list(traceback.walk_stack(innermost))):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in ("rankwatch", "torch", "threading"):
                found += list(frame.f_locals.values())
                if not frame.f_code.co_filename.startswith(libraries):
                    found += list(frame.f_globals.values())
    return found


def _children(value: object) -> list[Any]:
    """Runs none of the script's code."""
    kind = type(value)
    if issubclass(kind, dict):
        size = dict.__len__(value)  # type: ignore[arg-type]
        return list(dict.values(value)) if size <= _LONGEST else []  # type: ignore[arg-type]
    bases: tuple[Any, ...] = (list, tuple, deque)
    for base in bases:
        if issubclass(kind, base):
            return list(base.__iter__(value)) if base.__len__(value) <= _LONGEST else []
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return []


def _parts_of_module(module: Any) -> list[Any]:
    names = vars(module)
    tables = (names.get(table, {}) for table in ("_parameters", "_buffers", "_modules"))
    # Not `isinstance`, which asks a lazy object for its class.
    tensor = sys.modules["torch"].Tensor
    plain = [value for value in list(names.values()) if type(value) is tensor]
    return plain + [value for table in tables for value in table.values()]


def _parts_of_optimizer(optimizer: Any) -> list[Any]:
    names = vars(optimizer)
    parts = list(names.values())
    for group in names.get("param_groups", ()):
        parts += [*group["params"], group.get("lr")]
    for state in list(names.get("state", {}).values()):
        parts += _children(state)
    return parts


def find(roots: Iterable[Any], kinds: tuple[type, ...]) -> list[Any]:
    """The values of these kinds that the roots, or any thread's variables, lead to."""
    torch = sys.modules["torch"]
    queue = deque((value, 0) for value in [*roots, *_variables()])
    seen: dict[int, object] = {}
    found, opened = [], 0
    while queue:
        value, depth = queue.popleft()
        kind = type(value)
        if issubclass(kind, _LEAVES) or id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(kind, kinds):
            found.append(value)
        elif issubclass(kind, torch.nn.Module):
            queue.extend((part, depth) for part in _parts_of_module(value))
        elif issubclass(kind, torch.optim.Optimizer):
            queue.extend((part, _DEEPEST) for part in _parts_of_optimizer(value))
        elif depth < _DEEPEST and opened < _MOST_OBJECTS:
            children = _children(value)
            opened += len(children)
            queue.extend((child, depth + 1) for child in children)
    return found
