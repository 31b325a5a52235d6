"""Sorts one commit's objects into those that the script makes again, and those that it does not.

A stateful object that State was given is kept as its `state_dict`, once, and every other mention of
it is a link. One that was made later is pickled whole.
"""

import collections
import operator
import pickle
import sys
import types
from typing import Any

import torch

from ..._format import Saved
from ..adapters import loaders, objects, optimizers
from ..adapters.given import Entry, Given
from ..adapters.objects import ATOMS, Path
from ..errors import NotKept
from ..serialize import attributes
from ..serialize.skeleton import Link

_CONTAINERS = (dict, list, tuple)
#: How many items of one plain object are searched for tensors that are views.
_BUDGET = 256
_TRUSTED = {*sys.stdlib_module_names, "numpy", "torch", "rankwatch"}


class Description:
    def __init__(self, given: Given, heirs: dict[int, Entry]) -> None:
        """Each of the `heirs`, by its id, stands for the given module whose place it has taken."""
        self._given, self._heirs = given, heirs
        #: By the id of each given stateful object: itself, its entry, and its state.
        self.saved: dict[int, tuple[Any, Entry, Saved]] = {}
        #: Those of them that only links lead to, and that are not pickled yet.
        self.linked: list[tuple[Entry, Saved]] = []
        #: By the id of each stateful object that is new: itself, and where it lies.
        self.made: dict[int, tuple[Any, Path]] = {}
        #: The tensors that lie outside stateful objects.
        self.tensors: dict[int, Any] = {}
        #: Each container that was copied to hold a `Saved`, and its entry.
        self.copies: list[tuple[Any, Entry]] = []
        #: The script's own classes that were pickled.
        self.kinds: set[type] = set()
        #: Parameters of new or regrouped optimizers that State was not given.
        self.strays: list[Any] = []
        self._results: dict[int, Any] = {}
        self._linked_from: dict[int, Any] = {}
        self._budget = 0

    def describe(self, value: Any, path: Path) -> Any:
        """The value, with a `Saved` in the place of each given stateful object."""
        if type(value) in ATOMS:
            return value
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
            return value
        if id(value) not in self._results:
            self._results[id(value)] = value
            self._results[id(value)] = self._describe(value, path)
        return self._results[id(value)]

    def _describe(self, value: Any, path: Path) -> Any:
        is_stateful = type(value) not in _CONTAINERS and objects.is_stateful(value)
        if is_stateful and (entry := self._entry(value)) is not None:
            return self._save(value, entry)
        if is_stateful or not isinstance(value, _CONTAINERS):
            self._budget = _BUDGET
            self._search(value, path)
            return value
        inner = objects.children(value)
        described = [self.describe(item, (*path, key)) for key, item in inner.items()]
        if all(map(operator.is_, described, inner.values())):
            return value
        entry = self._given.entry(value)
        if entry is None and type(value) not in _CONTAINERS:
            # A copy would lose its class. Its links lead to the states instead.
            self._link_all(described)
            return value
        copy: Any = described if isinstance(value, list) else tuple(described)
        if isinstance(value, dict):
            copy = dict(zip(inner, described, strict=True))
        if entry is not None:
            self.copies.append((copy, entry))
        return copy

    def _link_all(self, described: Any) -> None:
        if isinstance(described, Saved):
            self.linked += [(at, one) for _, at, one in self.saved.values() if one is described]
        elif type(described) in _CONTAINERS and id(described) not in self._linked_from:
            self._linked_from[id(described)] = described
            for item in objects.children(described).values():
                self._link_all(item)

    def _search(self, value: Any, path: Path | None) -> None:
        """`path` is None inside an object that may leave some of what it holds out of pickles."""
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
            return
        inner: dict[Any, Any] = {}
        if isinstance(value, (*_CONTAINERS, collections.deque)):
            if len(value) <= self._budget:
                inner = value if isinstance(value, dict) else dict(enumerate(value))
        elif objects.is_stateful(value):
            if path and self._entry(value) is None:
                self.made[id(value)] = (value, path)
                if not isinstance(value, torch.optim.Optimizer):
                    inner, path = attributes.of(value), None
        elif attributes.are_everything(type(value)):
            inner = attributes.of(value)
            path = path if attributes.are_all_pickled(type(value)) else None
        self._budget -= len(inner)
        for key, item in inner.items() if self._budget >= 0 else ():
            if type(item) not in ATOMS:
                self._search(item, path and (*path, key))

    def _entry(self, value: Any) -> Entry | None:
        return self._given.entry(value) or self._heirs.get(id(value))

    def _save(self, value: Any, entry: Entry) -> Saved:
        if id(value) not in self.saved:
            saved = objects.save(value)
            if optimizers.is_stock(value):
                members = optimizers.parameters(value)
                if list(map(id, members)) != self._given.members.get(entry.name):
                    saved.extra = [
                        list(map(self.link, group["params"])) for group in value.param_groups
                    ]
            self.saved[id(value)] = (value, entry, saved)
        return self.saved[id(value)][2]

    def link(self, parameter: Any) -> Any:
        entry = self._given.entry(parameter)
        if entry is None:
            self.strays.append(parameter)
        return parameter if entry is None else Link(entry.name)

    def reduce(self, value: Any) -> Any:
        """For the pickler, which asks about all but tensors and the built-in containers."""
        if isinstance(value, type | types.FunctionType):
            self._check_defined(value)
            return NotImplemented
        entry = self._entry(value)
        if entry is None:
            if loaders.is_loader(value):
                raise pickle.PicklingError(f"it has a {type(value).__name__} that is new")
            is_plain = getattr(type(value), "__getstate__", None) is _OPTIMIZERS_GETSTATE
            if is_plain and optimizers.is_stock(value):
                return optimizers.reduce(value, self.link)
        elif entry.is_stateful:
            if id(value) not in self.saved:
                self.linked.append((entry, self._save(value, entry)))
            return Link(entry.name).__reduce__()
        elif self._given.is_dataset(value):
            return Link(entry.name).__reduce__()
        elif shared := self._given.sharing.get(id(value)):
            return _without_datasets(value, shared)
        return NotImplemented

    def _check_defined(self, value: Any) -> None:
        module = value.__module__ or ""
        if isinstance(value, type) and module.partition(".")[0] not in _TRUSTED:
            self.kinds.add(value)
        name = value.__qualname__.partition(".")[0]
        if module == "__main__" and name.isidentifier() and name not in self._given.defined:
            raise NotKept(
                f"State cannot keep a value that needs {name}, which the script defines after "
                "State(), too late for a resume. Define it before State()."
            )


_OPTIMIZERS_GETSTATE = torch.optim.Optimizer.__getstate__


def _without_datasets(value: Any, shared: dict[str, Entry]) -> Any:
    """A list or a tensor can be a dataset too, and the pickler does not ask about those."""
    links = {id(entry.get()): Link(entry.name) for entry in shared.values() if not entry.is_gone()}

    def replace(state: Any) -> Any:
        if type(state) is dict:
            return {name: links.get(id(item), item) for name, item in state.items()}
        return tuple(map(replace, state)) if type(state) is tuple else state

    reduced = value.__reduce_ex__(5)
    if isinstance(reduced, str) or len(reduced) < 3:
        return reduced
    return (*reduced[:2], replace(reduced[2]), *reduced[3:])
