"""Names each object that a State was given, by the keys and attributes that led to it then.

A script that starts again makes the same objects under the same names. So a commit can say which of
its objects is which of the script's, wherever they have moved since, and which ones are new.
"""

import collections
import dataclasses
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, Sampler

from ..errors import NotKept
from ..serialize import attributes, tensors
from . import flat, loaders, modules
from .objects import ATOMS, Path, dotted, is_stateful

_SEQUENCES = (list, tuple, collections.deque)
#: Inside a stateful object, more items than this are taken for data.
_MOST_ITEMS = 10_000
#: How many containers deep the search goes there.
_DEEPEST = 3


class Entry:
    __slots__ = ("_held", "_weak", "below", "depth", "is_stateful", "name", "place", "storage")

    def __init__(self, value: Any, name: Path, depth: int) -> None:
        self.name = name
        #: 0 if commits hold it as it is, and else how far it lies inside an object that chooses.
        self.depth = depth
        self.below: dict[str | int, Entry] = {}
        is_tensor = isinstance(value, torch.Tensor)
        self.is_stateful = not is_tensor and is_stateful(value)
        self.place = tensors.place(value) if is_tensor else None
        self.storage = weakref.ref(value.untyped_storage()) if self.place else None
        self._held: Any = None
        self._weak: Any = None
        if type(value).__weakrefoffset__:
            self._weak = weakref.ref(value)
        else:
            self._held = value

    def get(self) -> Any:
        """None once the script has let go of it."""
        value = self._held if self._weak is None else self._weak()
        if isinstance(value, torch.Tensor) and hasattr(value, "_fix_weakref"):
            value._fix_weakref()
        return value

    def is_gone(self) -> bool:
        # The two references are this entry's and the argument.
        if self._weak is None and sys.getrefcount(self._held) <= 2:
            self._held = None
        return self.get() is None and (self.storage is None or self.storage() is None)


class Given:
    """Make it before a resume changes the values. It keeps no model or optimizer alive."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.keywords = list(values)
        #: By id. An id may have passed to another object since, which `entry` sees.
        self.entries: dict[int, Entry] = {}
        #: The tensors that can get gradients.
        self.leaves: dict[str, Any] = {}
        #: The ids of each optimizer's parameters, which `leaves` keeps alive.
        self.members: dict[Path, list[int]] = {}
        #: The modules and optimizers, but for those that are part of a module.
        self.roots: list[Entry] = []
        #: How each of these modules began.
        self.baselines: dict[Path, modules.Baseline] = {}
        #: For the id of each object that shares a loader's dataset: its attributes that do.
        self.sharing: dict[int, dict[str, Entry]] = {}
        #: Classes and functions that the script defines later cannot be unpickled by State().
        self.defined = set(vars(sys.modules["__main__"]))
        self._top = Entry(None, (), 0)
        self._datasets: set[int] = set()
        self._walk(values)

    def entry(self, value: Any) -> Entry | None:
        found = self.entries.get(id(value))
        return found if found is not None and found.get() is value else None

    def entry_at(self, name: Path) -> Entry | None:
        entry = self._top
        for key in name:
            if key not in entry.below:
                return None
            entry = entry.below[key]
        return entry

    def find(self, name: Path) -> Any:
        entry = self.entry_at(name)
        return None if entry is None else entry.get()

    def _walk(self, values: dict[str, Any]) -> None:
        # What commits hold as it is comes first, so that it gets the depth 0. What optimizers hold
        # comes last, so that a parameter is named by its module.
        queues: list[collections.deque[Any]] = [collections.deque() for _ in range(3)]
        edges, inner, last = queues
        edges.extend((self._top, name, values[name], 0) for name in sorted(values))
        # An id must not pass to another object during the walk.
        alive = []
        while any(queues):
            parent, key, value, depth = (edges or inner or last).popleft()
            if id(value) not in self.entries:
                if type(value) in ATOMS or isinstance(value, attributes.GLOBALS):
                    continue
                alive.append(value)
                entry = self.entries[id(value)] = Entry(value, (*parent.name, key), depth)
                self._note(entry, value, parent)
                if id(value) in self._datasets and parent is not self._top:
                    entry.depth = _DEEPEST + 1
                deep = last if isinstance(value, torch.optim.Optimizer) else inner
                for step, child, its_depth in self._inside(entry, value):
                    if type(child) not in ATOMS:
                        (deep if its_depth else edges).append((entry, step, child, its_depth))
            parent.below[key] = self.entries[id(value)]
        for value in alive if self._datasets else ():
            self._note_sharing(value)

    def _note(self, entry: Entry, value: Any, parent: Entry) -> None:
        if isinstance(value, torch.Tensor):
            is_leaf = isinstance(value, torch.nn.Parameter) or (
                value.requires_grad and value.is_leaf
            )
            if is_leaf and not flat.is_partition(value):
                key = dotted(entry.name)
                while key in self.leaves:  # As with the keys 1 and "1".
                    key += "'"
                self.leaves[key] = value
        elif isinstance(value, torch.optim.Optimizer):
            self.roots.append(entry)
        elif isinstance(value, torch.nn.Module) and not isinstance(parent.get(), torch.nn.Module):
            self.roots.append(entry)
            modules.reshard(value)
            self.baselines[entry.name] = modules.Baseline(value)

    def _inside(self, entry: Entry, value: Any) -> Iterator[tuple[Any, Any, int]]:
        depth = entry.depth
        if isinstance(value, torch.Tensor) or depth > _DEEPEST:
            return
        children: Iterable[tuple[Any, Any]]
        left_out: set[str] = set()
        if loaders.is_loader(value):
            children, depth = [("dataset", getattr(value, "dataset", None))], _DEEPEST + 1
        elif isinstance(value, torch.nn.Module):
            parts = (value._modules, value._parameters, value._buffers)
            children, depth = [pair for part in parts for pair in part.items()], 1
        elif isinstance(value, torch.optim.Optimizer):
            inner = attributes.of(value).items()
            wrapped = [pair for pair in inner if isinstance(pair[1], torch.optim.Optimizer)]
            groups = getattr(value, "param_groups", ())
            members = [parameter for group in groups for parameter in group["params"]]
            self.members[entry.name] = list(map(id, members))
            children = [*wrapped, *enumerate(members)]
            depth = 1
        elif entry.is_stateful:
            children, depth = attributes.of(value).items(), 1
        elif isinstance(value, (dict, *_SEQUENCES)):
            if depth and len(value) > _MOST_ITEMS:
                return
            children = _items(value)
            depth += bool(depth)
        elif not depth and attributes.are_everything(type(value)):
            children = attributes.of(value).items()
            left_out = attributes.left_out(value)
            depth = int(isinstance(value, Dataset))
        elif dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
            children, depth = attributes.of(value).items(), depth + 1
        else:
            return
        children = list(children)
        for key, child in children:
            is_source = isinstance(value, Sampler) and key in ("dataset", "data_source")
            if is_source and type(child) not in ATOMS:
                self._datasets.add(id(child))
            elif type(child) not in ATOMS and loaders.is_loader(child):
                self._datasets.add(id(getattr(child, "dataset", child)))
        for key, child in children:
            yield key, child, depth or int(key in left_out)

    def _note_sharing(self, value: Any) -> None:
        entry = self.entries[id(value)]
        if not entry.is_stateful and attributes.are_everything(type(value)):
            shared = {
                str(key): child
                for key, child in entry.below.items()
                if id(child.get()) in self._datasets and not child.is_stateful
            }
            if shared:
                self.sharing[id(value)] = shared

    def is_dataset(self, value: Any) -> bool:
        """Of a loader, and not a keyword of its own."""
        entry = self.entry(value) if id(value) in self._datasets else None
        return entry is not None and entry.depth > 0 and not entry.is_stateful

    def check_iterators(self) -> None:
        """A native iterator cannot be moved, so the script's own name for it would go stale."""
        fixed = {
            key: entry
            for key, entry in self.entries.items()
            if not entry.depth
            and not entry.is_stateful
            and hasattr(kind := type(entry.get()), "__next__")
            and not attributes.are_everything(kind)
            and not hasattr(kind, "seek")
        }
        frame: Any = sys._getframe() if fixed else None
        while frame is not None:
            if not frame.f_globals.get("__name__", "").startswith("rankwatch."):
                for variable, value in list(frame.f_locals.items()):
                    if id(value) in fixed:
                        where = dotted(fixed[id(value)].name)
                        raise NotKept(
                            f"State cannot put the position of {where} back into the variable "
                            f"{variable}, which is a {type(value).__name__}. Drop the variable "
                            f"and use state.{where}, or keep a number in the State."
                        )
            frame = frame.f_back


def _items(container: Any) -> list[tuple[Any, Any]]:
    if not isinstance(container, dict):
        return [] if ATOMS.issuperset(map(type, container)) else list(enumerate(container))
    return [
        (key if type(key) in (str, int) else f"#{number}", item)
        for number, (key, item) in enumerate(container.items())
    ]
