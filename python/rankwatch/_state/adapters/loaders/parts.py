"""What a loader's samplers, dataset and transforms carry from one batch or epoch to the next."""

import collections
import contextlib
import ctypes
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from .. import generators

#: The attributes that lead from a loader to whatever shuffles or masks for it.
_LINKS = ("base_dataloader", "batch_sampler", "sampler", "dataset", "_sampler", "collate_fn")
#: A longer list holds samples, not transforms or datasets.
_LONGEST = 64
_MOST_OBJECTS = 2000
_DEPTH = 7
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor)
_SMALL = (int, float, bool, str, type(None))
_LARGE = ("list", "tuple", "dict", "defaultdict", "set", "deque", "ndarray", "Tensor")

#: Pickles, by their owner's path and the attribute's name.
Attributes = dict[tuple[str, str], bytes]


def base_of(loader: Any) -> Any:
    """Accelerate's loader stands in for one of torch's."""
    return vars(loader).get("base_dataloader", loader)


def reachable(
    roots: dict[str, Any], is_closed: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[str, Any, dict[Any, Any]]]:
    """Each object once, nearest first, with its path and what it holds."""
    queue = collections.deque((path, root, 0) for path, root in roots.items())
    seen: set[int] = set()
    while queue and len(seen) < _MOST_OBJECTS:
        path, owner, depth = queue.popleft()
        if type(owner) in _SMALL or id(owner) in seen or issubclass(type(owner), _OPAQUE):
            continue
        seen.add(id(owner))
        held = _held(owner)
        yield path, owner, held
        if depth < _DEPTH and not is_closed(owner):
            names = sorted(held, key=lambda name: name not in _LINKS)
            queue.extend(
                (f"{path}.{name}", held[name], depth + 1) for name in names if name != "_iterator"
            )


def _held(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, dict | list | tuple) and len(owner) > _LONGEST:
        return {}
    if isinstance(owner, dict):
        return owner
    if isinstance(owner, list | tuple):
        return dict(enumerate(owner))
    if isinstance(owner, types.MethodType):
        return {"self": owner.__self__}
    try:
        held = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
    return held if isinstance(held, dict) else {}


def _is_generator(value: Any) -> bool:
    return generators.is_generator(value) and not isinstance(value, random.SystemRandom)


def get_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())
    if hasattr(generator, "getstate"):
        return pickle.dumps(generator.getstate())
    if hasattr(generator, "get_state"):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(getattr(generator, "bit_generator", generator).state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        is_raw = isinstance(state, bytes)
        generator.set_state(
            torch.frombuffer(bytearray(state), dtype=torch.uint8) if is_raw else state
        )
    elif hasattr(generator, "setstate"):
        generator.setstate(pickle.loads(state))
    elif hasattr(generator, "set_state"):
        generator.set_state(pickle.loads(state))
    else:
        getattr(generator, "bit_generator", generator).state = pickle.loads(state)


class OwnGenerators:
    """Those that can be reached from some objects."""

    def __init__(self, roots: dict[str, Any]) -> None:
        # An attribute named `generator` may get one only when the first epoch starts.
        self._places = [
            (path if name == "generator" else f"{path}:{name}", held, name)
            for path, owner, held in reachable(roots)
            if not _is_generator(owner)
            for name, value in held.items()
            if name == "generator" or _is_generator(value)
        ]

    def found(self) -> dict[str, Any]:
        places = ((path, held.get(name)) for path, held, name in self._places)
        return {path: value for path, value in places if _is_generator(value)}

    def with_global(self) -> dict[str, Any]:
        """With the host's global ones."""
        found = {"python": random, "torch": torch.default_generator, **self.found()}
        if numpy := sys.modules.get("numpy.random"):
            found["numpy"] = numpy
        return found


def get_states(found: dict[str, Any]) -> dict[str, bytes]:
    return {path: get_state(generator) for path, generator in found.items()}


def set_states(found: dict[str, Any], states: dict[str, Any]) -> None:
    for path in found.keys() & states.keys():
        set_state(found[path], states[path])


class Changes:
    """The attributes that differ from what the script built, such as an epoch or a shuffled list.

    Of a map-style dataset only `epoch` counts: the rest is samples, or caches of them.
    """

    def __init__(self, root: Any, built: Attributes | None = None) -> None:
        self._owners: dict[str, tuple[str, dict[str, Any]]] = {}
        self._samples: set[int] = set()
        roots = {"0": root, "0.dataset": getattr(root, "dataset", None)}
        for path, owner, held in reachable(roots):
            if path.endswith((".dataset", ".data_source")):
                self._samples.add(id(owner))
            is_named_so = path.endswith("sampler") and not isinstance(owner, dict | list | tuple)
            if isinstance(owner, IterableDataset):
                self._owners[path] = "stream", held
            elif isinstance(owner, Dataset) or (path == "0" and "base_dataloader" in held):
                self._owners[path] = "dataset", held
            elif isinstance(owner, Sampler) or is_named_so:
                self._owners[path] = "sampler", held
        self._large: dict[tuple[str, str], tuple[Any, bytes | None]] = {}
        self.built = self._pickles() if built is None else built

    def _values(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for path, (role, held) in self._owners.items():
            for name, value in held.items():
                if role == "sampler":
                    is_kept = type(value) in _SMALL or type(value).__name__ in _LARGE
                elif role == "stream":
                    is_names = type(value) is list and value and type(value[0]) in _SMALL
                    is_kept = type(value) is int or bool(is_names)
                else:
                    is_kept = name in ("epoch", "iteration") and type(value) is int
                if is_kept and id(value) not in self._samples:
                    yield (path, name), value

    def _pickles(self) -> Attributes:
        found = {}
        for key, value in self._values():
            if type(value) in _SMALL:
                found[key] = pickle.dumps(value)
                continue
            if key not in self._large or self._large[key][0] is not value:
                self._large[key] = value, None
                with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                    self._large[key] = value, pickle.dumps(value)
            if (pickled := self._large[key][1]) is not None:
                found[key] = pickled
        return found

    def look_again(self) -> None:
        """Lists and arrays are too large to compare at each commit."""
        self._large.clear()

    def take(self) -> Attributes:
        return {key: now for key, now in self._pickles().items() if now != self.built.get(key)}

    def put_back(self, changes: Attributes) -> None:
        self.look_again()
        now, wanted = self._pickles(), self.built | changes
        for path, name in now.keys() - wanted.keys():
            del self._owners[path][1][name]
        for (path, name), pickled in wanted.items():
            if path in self._owners and now.get((path, name)) != pickled:
                held, value = self._owners[path][1], pickle.loads(pickled)
                if type(value) is list and type(held.get(name)) is list:
                    held[name][:] = value
                else:
                    held[name] = value
        self.look_again()
