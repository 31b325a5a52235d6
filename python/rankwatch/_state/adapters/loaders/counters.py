"""The `enumerate` or `islice` around an iterator, which must go on counting where it was.

Python has no way to set their counts, so they are written where CPython keeps them.
"""

import ctypes
import gc
import itertools
import sys
import traceback
import types
from collections.abc import Hashable
from typing import Any

#: An `enumerate`'s next index, or how many more an `islice` wants.
Counts = list[tuple[str, int]]

_COUNTERS = (enumerate, itertools.islice)
_WRAPPERS = (*_COUNTERS, itertools.cycle, itertools.chain, zip, map, types.GeneratorType)
_DEPTH = 6

_found_at: dict[Hashable, list[type]] = {}


class _Enumerate(ctypes.Structure):
    _fields_ = (("index", ctypes.c_ssize_t),)


class _Islice(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_ssize_t) for name in ("it", "next", "stop", "step", "count"))


def _fields(counter: Any) -> Any:
    layout = _Enumerate if type(counter) is enumerate else _Islice
    return layout.from_address(id(counter) + object.__basicsize__)


def find(iterator: Any, place: Hashable) -> list[Any]:
    """The counters and cycles that take from `iterator`, which is being asked for a batch.

    Searching all objects is slow. So a `place` that had none is taken to have none, and those
    that it had are first looked for among the young objects.
    """
    expected = _found_at.get(place)
    if expected == []:
        return []
    found = _around(iterator, _wrappers(gc.get_objects(0) + gc.get_objects(1))) if expected else []
    if list(map(type, found)) != expected:
        found = _around(iterator, _wrappers(gc.get_objects()))
    _found_at[place] = list(map(type, found))
    return found


def _wrappers(objects: list[Any]) -> list[Any]:
    kinds = set(map(id, _WRAPPERS))
    return list(itertools.compress(objects, map(kinds.__contains__, map(id, map(type, objects)))))


def _around(iterator: Any, wrappers: list[Any]) -> list[Any]:
    # A running generator does not show what it holds, but it is on the stack.
    frames: list[Any] = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    running = [
        wrapper
        for wrapper in wrappers
        if type(wrapper) is types.GeneratorType
        and wrapper.gi_running
        and wrapper.gi_frame in frames
    ]
    running.sort(key=lambda generator: frames.index(generator.gi_frame))
    found: list[Any] = []
    for inner in (iterator, *running):
        for _ in range(_DEPTH):
            inner = next((outer for outer in wrappers if _takes_from(outer, inner)), None)
            if inner is None:
                break
            if type(inner) in (*_COUNTERS, itertools.cycle):
                found.append(inner)
    return found


def _takes_from(outer: Any, inner: Any) -> bool:
    if type(outer) is types.GeneratorType:
        return False
    held = gc.get_referents(outer)
    if type(outer) in (zip, map):
        held = [item for part in held if type(part) is tuple for item in part]
    return any(item is inner for item in held)


def is_counter(value: Any) -> bool:
    if type(value) is itertools.islice:
        fields = _fields(value)
        return bool(fields.step == 1 and fields.stop >= 0 and fields.next == fields.count)
    return type(value) is enumerate


def release(counters: list[Any]) -> bool:
    """Drops those that only the list holds, since they take no weak references. True if any."""
    count = len(counters)
    while counters and sys.getrefcount(counters[-1]) <= 2:
        counters.pop()
    return len(counters) < count


def take(counters: list[Any]) -> Counts:
    counts = []
    for counter in counters:
        fields, kind = _fields(counter), type(counter).__name__
        counts.append((kind, fields.index if kind == "enumerate" else fields.stop - fields.count))
    return counts


def put_back(counters: list[Any], counts: Counts) -> None:
    """While they wait for their next batch."""
    if [type(counter).__name__ for counter in counters] == [kind for kind, _ in counts]:
        for counter, (kind, count) in zip(counters, counts, strict=True):
            fields = _fields(counter)
            if kind == "enumerate":
                fields.index = count
            elif 0 < count < fields.stop - fields.count:
                fields.count = fields.next = fields.stop - count
