"""Turns a State's values into pickles and a list of tensors."""

import collections
import operator
import pickle
import weakref
from typing import Any

import torch

from ..._util import collector
from ..adapters import buckets, generators, gradients, loaders, modules, objects, optimizers, rnn
from ..adapters.given import Entry, Given
from ..adapters.objects import Path, dotted
from ..adapters.spent import SpentGradients
from ..errors import NotKept, StateError, one_line
from ..serialize import shards, tensors
from ..serialize.skeleton import Packer, Unpacker
from ..serialize.tables import Tables
from .describe import Description

_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError)
_FAULTS = (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError)
_STEPPERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_DEVICE = operator.itemgetter(3)


class Capturer:
    def __init__(self, given: Given | None = None) -> None:
        """`given` is what State was called with, before any resume. By default, the values are."""
        self._placings = shards.Placings()
        self._tables = Tables(self._placings)
        self._buckets = buckets.Recorder()
        self._spent = SpentGradients()
        self._has_given = given is not None
        self._top: Any = None
        self._begin(given or Given({}))
        self._given.check_iterators()
        #: The classes whose pickles have been seen to load.
        self._proven: set[type] = set()

    def _begin(self, given: Given) -> None:
        self._given = given
        self._precision = optimizers.precision(given)
        self._gradients = gradients.Recorder(given, self._spent)
        self._watches: dict[Path, modules.Watch] = {}
        #: New modules that cannot be pickled, and the entries of those that they have replaced.
        self._heirs: weakref.WeakKeyDictionary[Any, Entry] = weakref.WeakKeyDictionary()
        #: What a commit may hold as it is, and what is held here until the script lets go.
        self._tracked = {key for key, entry in given.entries.items() if entry.depth <= 1}
        self._tracked -= {key for key in self._tracked if _is_part(given.entries[key])}
        self._storages = {
            entry.place[0]: entry for entry in reversed(given.entries.values()) if entry.place
        }

    def capture(self, values: dict[str, Any], notes: dict[str, Any]) -> Packer:
        # The collector would take the many short-lived objects for old ones, and then walk the
        # whole heap every hundred commits or so.
        with collector.paused():
            if not self._has_given:
                self._assume_given(values)
            return self._capture(values, notes)

    def _assume_given(self, values: dict[str, Any]) -> None:
        top = {
            name: id(value) for name, value in values.items() if type(value) not in objects.ATOMS
        }
        if (list(values), top) != self._top:
            self._top = (list(values), top)
            self._begin(Given(values))

    def _describe(self, values: dict[str, Any]) -> tuple[Description, dict[str, Any]]:
        description = Description(self._given, {id(one): at for one, at in self._heirs.items()})
        return description, {name: description.describe(values[name], (name,)) for name in values}

    def _capture(self, values: dict[str, Any], notes: dict[str, Any]) -> Packer:
        orders = self._buckets.orders(values)
        description, described = self._describe(values)
        for made, path in description.made.values():
            self._check_made(made, path)
        packer = self._tables.pack(values, described)
        packer.reduce = description.reduce
        try:
            packer.dump(described)
            context = {"keywords": self._given.keywords, "buckets": orders, "notes": notes}
            made = [(one, objects.save(one)) for one, _ in description.made.values()]
            packer.dump({**context, "made": made})
            while description.linked:
                entry, saved = description.linked.pop(0)
                packer.dump({"objects": {dotted(entry.name): saved}})
        except (NotKept, *_FAULTS):
            raise
        except _UNPICKLABLE:
            if self._find_heirs(description):
                return self._capture(values, notes)
            self._blame(values)
            raise
        pickled = packer.memo.copy()
        _check_strays(description, pickled, self._given)
        context = self._origins(description, pickled, packer.variables)
        context |= {"modules": self._modules(description), "precision": self._precision}
        context |= self._gradients.take(self._watches, packer.variables)
        packer.dump({**context, "parameters": self._bare_parameters(description, packer)})
        devices = set(map(_DEVICE, packer.forms))
        rnns = [one for watch in self._watches.values() for one in watch.rnns]
        for one, _ in made:
            rnns += [part for part in _submodules(one) if isinstance(part, torch.nn.RNNBase)]
        packer.dump({"dropout": rnn.take(rnns, devices), "generators": generators.take(devices)})
        packer.reduce = None
        if not description.kinds <= self._proven:
            self._try_loading(packer, description.kinds)
        return packer

    def _origins(
        self, description: Description, pickled: dict[int, Any], variables: list[Any]
    ) -> dict[str, Any]:
        """Which of the script's own objects each one is, or whose memory it shares."""
        given = self._given
        homes = [(saved, entry.name) for _, entry, saved in description.saved.values()]
        homes += [(copy, entry.name) for copy, entry in description.copies]
        moved = []
        for key in pickled.keys() & given.entries.keys():
            value = pickled[key][1]
            entry = given.entry(value)
            if entry is not None and not entry.is_stateful and not given.is_dataset(value):
                homes.append((value, entry.name))
                if entry.place and entry.place != tensors.place(value):
                    moved.append(value)
        vacant = []
        for key in self._tracked - pickled.keys() - description.saved.keys():
            entry = given.entries[key]
            is_free = entry.is_gone() or isinstance(entry.get(), _STEPPERS)
            if is_free and not entry.depth:
                vacant.append(entry.name)
        held = (description.tensors | {id(one): one for one in variables}).items()
        new = [one for key, one in held if key in pickled and given.entry(one) is None]
        return {"homes": homes, "moved": moved, "vacant": vacant, "views": self._views(new + moved)}

    def _views(self, new: list[Any]) -> list[tuple[Any, ...]]:
        """Each with the name of a given tensor in its storage, or else a number and a size."""
        sharing = collections.defaultdict(list)
        for tensor in new:
            place = tensors.place(tensor)
            if place and tensor.numel() and not tensor.is_conj() and not tensor.is_neg():
                sharing[place[0]].append((tensor, place))
        views: list[tuple[Any, ...]] = []
        for key, members in sharing.items():
            storage, owner = members[0][0].untyped_storage(), self._storages.get(key)
            is_given = owner and owner.storage and owner.storage() is storage
            if is_given or len(members) > 1:
                base = owner.name if owner and is_given else len(views)
                views += [(one, base, storage.nbytes(), at[1], at[3]) for one, at in members]
        return views

    def _modules(self, description: Description) -> dict[Path, Any]:
        """What their `state_dict` leaves out. Some may lie inside another stateful object."""
        loaded = {entry.name: value for value, entry, _ in description.saved.values()}
        before, self._watches = self._watches, {}
        for name, baseline in self._given.baselines.items():
            is_wrapped = any(name[:length] in loaded for length in range(len(name)))
            module = loaded.get(name, self._given.find(name) if is_wrapped else None)
            if module is not None:
                watch = before.get(name)
                if watch is None or (
                    watch.root is not module or watch.is_loaded != (name in loaded)
                ):
                    watch = modules.Watch(module, dotted(name), baseline, name in loaded)
                self._watches[name] = watch
        return {name: watch.take() for name, watch in self._watches.items()}

    def _bare_parameters(self, description: Description, packer: Packer) -> dict[str, Any]:
        """Those that an optimizer of the State trains, and that nothing else in it holds."""
        held = [one for one, _, _ in description.saved.values()]
        held += [one for one, _ in description.made.values()]
        trained: set[int] = set()
        for optimizer in filter(optimizers.is_stock, held):
            trained.update(map(id, optimizers.parameters(optimizer)))
        for watch in self._watches.values():
            trained.difference_update(watch.parameter_ids)
        return {
            key: leaf.detach()
            for key, leaf in (self._given.leaves.items() if trained else ())
            if id(leaf) in trained and not packer.holds(tensors.memory(leaf))
        }

    def _check_made(self, made: Any, path: Path) -> None:
        where = dotted(path)
        if loaders.is_loader(made):
            raise NotKept(
                f"State cannot keep {where}, a loader that was made after State(). Give each "
                "loader to State() itself, in a dict or a list if there are several."
            )
        before = self._given.find(path)
        if before is not None and any(part is before for part in _submodules(made)):
            raise NotKept(
                f"State cannot keep {where}, which was wrapped in a {type(made).__name__} after "
                "State(): a script that starts again would wrap it twice. Wrap it before State()."
            )

    def _find_heirs(self, description: Description) -> bool:
        """A module that cannot be pickled can still be loaded into the one that it replaced."""
        found = False
        for made, path in description.made.values():
            entry = self._given.entry_at(path)
            baseline = entry and self._given.baselines.get(entry.name)
            if entry and baseline and isinstance(made, torch.nn.Module):
                is_free = all(entry is not other for _, other, _ in description.saved.values())
                if is_free and baseline.is_built_like(modules.Baseline(made)):
                    self._heirs[made], found = entry, True
        return found

    def _blame(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            description, described = self._describe({name: value})
            packer = Packer(self._placings)
            packer.reduce = description.reduce
            try:
                packer.dump(described)
                while description.linked:
                    packer.dump(description.linked.pop()[1])
            except _UNPICKLABLE as error:
                if type(error) is StateError:  # A loader's refusal has its own advice.
                    raise
                advice = "Give it state_dict and load_state_dict methods, or leave it out."
                if description.made:
                    advice = (
                        "Make it before State(), give it to State(), and change it in place, as "
                        "with load_state_dict."
                    )
                elif description.saved:
                    advice = "Make its state_dict return only what can be pickled."
                raise NotKept(
                    f"State cannot keep {name}, which cannot be pickled ({one_line(error)}). "
                    + advice
                ) from error

    def _try_loading(self, packer: Packer, kinds: set[type]) -> None:
        """Once for each class, so that a pickle that does not load shows now."""
        # The copy's finalizer could close what the script still uses.
        if not any(hasattr(kind, "__del__") for kind in kinds):
            states = generators.take()
            try:
                Unpacker(packer.buffer.getvalue(), _Trial(packer.tensors, self._given)).read()
            except _FAULTS:
                raise
            except Exception as error:
                names = ", ".join(sorted(kind.__name__ for kind in kinds - self._proven))
                raise NotKept(
                    f"State cannot keep a value of class {names}, whose pickle does not load "
                    f"({one_line(error)}). Give it state_dict and load_state_dict methods, and "
                    "give it to State()."
                ) from error
            finally:
                generators.put_back(states)
        self._proven |= kinds


class _Trial:
    """Gives a pickle the script's own tensors, so that nothing large is copied."""

    def __init__(self, held: list[Any], given: Given) -> None:
        self._held, self._given = held, given

    def tensor(self, number: int) -> Any:
        return self._held[number].detach()

    def shard(self, local: Any, placing: shards.Placing) -> Any:
        return self.tensor(local) if isinstance(local, int) else local

    def given(self, name: Path) -> Any:
        return self._given.find(name)


def _is_part(entry: Entry) -> bool:
    return entry.depth > 0 and isinstance(entry.get(), torch.Tensor | torch.nn.Module)


def _submodules(value: Any) -> Any:
    return value.modules() if isinstance(value, torch.nn.Module) else ()


def _check_strays(description: Description, pickled: dict[int, Any], given: Given) -> None:
    """A new parameter of an optimizer must be one that the State holds elsewhere too."""
    if not description.strays:
        return
    held = set(description.tensors)
    for _, value in pickled.values():
        if isinstance(value, torch.nn.Module) and given.entry(value) is None:
            held.update(map(id, value._parameters.values()))
    if not held.issuperset(map(id, description.strays)):
        raise NotKept(
            "State cannot keep an optimizer that has, since State(), taken a parameter that State "
            "was not given. Make all parameters before State(), and give it their modules."
        )
