"""Reads and writes what an object holds, past any `__setattr__` that its class has."""

import contextlib
import enum
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

_HEAP_TYPE = 1 << 9
#: Pickles name these, and do not copy them.
GLOBALS = (type, types.FunctionType, types.ModuleType, enum.Enum)

_Answer = TypeVar("_Answer")


def _cached(question: Callable[[Any], _Answer]) -> Callable[[Any], _Answer]:
    return functools.lru_cache(maxsize=1024)(question)


def of(value: Any) -> dict[str, Any]:
    kind: Any = type(value)
    found = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def put(value: Any, name: str, item: Any) -> None:
    kind: Any = type(value)
    if slot := _slots(kind).get(name):
        slot.__set__(value, item)
    else:
        vars(value)[name] = item


def remove(value: Any, name: str) -> None:
    kind: Any = type(value)
    if slot := _slots(kind).get(name):
        slot.__delete__(value)
    else:
        del vars(value)[name]


def left_out(value: Any) -> set[str]:
    """The attributes that its class may keep out of pickles, such as a lock or an open file."""
    kind: Any = type(value)
    if are_all_pickled(kind):
        return set()
    state = None
    with contextlib.suppress(Exception):  # If it cannot be pickled, the commit says so.
        state = value.__getstate__() if kind.__reduce__ is object.__reduce__ else None
    kept = state if isinstance(state, dict) else {}
    return {name for name, item in of(value).items() if item is not None and kept.get(name) is None}


@_cached
def _slots(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


@_cached
def are_everything(kind: type) -> bool:
    """Whether its instances have nothing but attributes, as with any class written in Python."""
    native = [
        base
        for base in kind.__mro__
        if not base.__flags__ & _HEAP_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    ]
    is_generic = all(base.__name__ in ("object", "Generic", "SimpleNamespace") for base in native)
    return is_generic and not issubclass(kind, GLOBALS)


@_cached
def are_all_pickled(kind: Any) -> bool:
    """False if the class chooses what goes into its pickles."""
    chosen = getattr(kind, "__getstate__", None)
    return kind is types.SimpleNamespace or (
        kind.__reduce__ is object.__reduce__
        and kind.__reduce_ex__ is object.__reduce_ex__
        and (
            chosen is getattr(object, "__getstate__", None)
            or getattr(chosen, "__module__", "") == "dataclasses"
        )
    )
