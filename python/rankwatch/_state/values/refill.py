"""Puts saved values into the script's own objects, so that its other names for them stay good.

A commit names the script's object for each of its own that has one. The others are new, and take
the place of an old one only if the script had let go of that. In a commit without such names, an
object goes into whatever lies in its place.
"""

import array
import collections
import functools
import io
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._format import Saved
from ..adapters import generators, loaders, optimizers, zero
from ..adapters.given import Given
from ..adapters.objects import ATOMS, Path, children, dotted, is_stateful, step
from ..errors import MismatchError, one_line
from ..serialize import attributes, tensors

#: In the place of a saved value: the script's own stays.
AFRESH = object()

_DICTS = (collections.OrderedDict, dict)
#: Copies whose finalizers could close what the script's own objects now hold.
_copies: list[Any] = []


def refill(
    values: dict[str, Any], saved: dict[str, Any], context: dict[str, Any], given: Given
) -> Callable[[Any], Any]:
    """Returns a function that says what one of the commit's objects has become."""
    filler = _Filler(given, context)
    filler.load_objects(context["objects"], None, ())
    filler.load_objects(saved, values, ())
    results = {}
    for name, value in saved.items():
        is_replaced = name in context.get("rebound", ()) and id(value) not in filler.holders
        if value is not AFRESH or name in values:
            results[name] = filler.fill(value, None if is_replaced else values.get(name), (name,))
    filler.reconnect()
    # The values that the script had deleted go, and all others keep their order.
    values.clear()
    values.update(results)
    return lambda value: filler.fill(value, None, ())


class _Filler:
    def __init__(self, given: Given, context: dict[str, Any]) -> None:
        self._given = given
        #: The saved objects that are, or hold, something that only the script can make.
        self.holders: set[int] = set()
        self._visited: set[int] = set()
        #: Each saved object, which is held so that its id stays its own, and what it has become.
        self._results: dict[int, tuple[Any, Any]] = {}
        self._is_named = "homes" in context
        found = [(saved, given.find(name)) for saved, name in context.get("homes", ())]
        self._homes = {id(saved): own for saved, own in found if own is not None}
        # The entries hold the script's objects only weakly, and the filling unlinks some.
        self._alive = [entry.get() for entry in given.entries.values()]
        self._vacant = {id(given.find(name)) for name in context.get("vacant", ())}
        self._moved = set(map(id, context.get("moved", ())))
        self._views = {id(saved): rest for saved, *rest in context.get("views", ())}
        self._storages: dict[Any, Any] = {
            base: owner.untyped_storage()
            for base, *_ in self._views.values()
            if not isinstance(base, int) and tensors.memory(owner := given.find(base)) is not None
        }
        #: The script's objects that are spoken for. One may be given under two names that have
        #: since come to differ, as in `best=model.state_dict()`.
        self._taken: set[Any] = set(map(id, self._homes.values()))
        self._module_storages: set[int | None] = set()
        #: Each saved storage of a module's, and the address that it has gone to.
        self._module_tensors: set[tuple[int | None, int]] = set()
        #: Each object that has loaded its state, its attributes before that, and its path.
        self._loaded: list[tuple[Any, dict[str, Any], Path]] = []
        self._is_reconnecting = False

    def load_objects(self, saved: Any, live: Any, path: Path) -> bool:
        if id(saved) in self._visited:
            return id(saved) in self.holders
        self._visited.add(id(saved))
        live = self._homes.get(id(saved), live)
        if isinstance(saved, Saved):
            self._load(saved, live, path)
        is_holder = isinstance(saved, Saved) or saved is AFRESH
        for key, child in children(saved).items():
            is_holder |= self.load_objects(child, _child(live, key), (*path, step(saved, key)))
        if is_holder:
            self.holders.add(id(saved))
        return is_holder

    def _load(self, saved: Saved, live: Any, path: Path) -> None:
        self._results[id(saved)] = (saved, live)
        if optimizers.is_stock(live) and saved.extra and not zero.is_zero(live):
            optimizers.regroup(live, self.fill(saved.extra, None, path))
        before = attributes.of(live)
        _load(saved, live, dotted(path))
        if isinstance(live, torch.nn.Module):
            for key, tensor in live.state_dict().items():
                if (local := tensors.memory(tensor)) is not None:
                    self._module_storages.add(tensors.storage(local))
                    self._module_tensors.add(
                        (tensors.storage(saved.state.get(key)), local.data_ptr())
                    )
        elif not loaders.is_loader(live):
            self._loaded.append((live, before, path))

    def reconnect(self) -> None:
        """A `load_state_dict` that keeps what it gets has kept copies of the script's objects."""
        self._is_reconnecting = True
        for live, before, path in self._loaded if self._is_named else ():
            for name, now in attributes.of(live).items():
                if now is not before.get(name) or isinstance(now, dict | list):
                    result = self.fill(now, before.get(name), (*path, name))
                    if result is not now:
                        attributes.put(live, name, result)

    def fill(self, saved: Any, live: Any, path: Path) -> Any:
        """`live` is what lies in its place."""
        if type(saved) in ATOMS:
            return saved
        if saved is AFRESH:
            return live
        if id(saved) in self._results:
            return self._results[id(saved)][1]
        if isinstance(saved, attributes.GLOBALS) or self._is_own(saved):
            return saved
        if loaders.is_loader(saved):  # Older saves hold torch's own loaders whole.
            if not loaders.is_loader(live):
                return saved
            loaders.load_whole(live, saved, dotted(path))
            return live
        if not self._is_named and is_stateful(live):
            if type(saved) is not type(live):
                raise MismatchError(_other_kind(dotted(path), type(saved).__name__, live))
            # It lies inside an object that was pickled whole.
            _load(Saved(type(saved).__name__, saved.state_dict()), live, dotted(path))
            return live
        target = self._target(saved, live)
        self._results[id(saved)] = (saved, target)
        if isinstance(saved, torch.Tensor):
            result = self._fill_tensor(saved, target, path)
        else:
            result = self._fill_object(saved, target, live if target is saved else target, path)
        if result is not saved and hasattr(type(saved), "__del__"):
            _copies.append(saved)
        self._results[id(saved)] = (saved, result)
        return result

    def _is_own(self, value: Any) -> bool:
        """A link has led to it. Only a container may have been handed copies since."""
        if self._is_reconnecting and isinstance(value, dict | list):
            return False
        is_data = self._is_reconnecting and isinstance(value, Iterator | torch.utils.data.Dataset)
        return is_data or self._given.entry(value) is not None

    def _target(self, saved: Any, live: Any) -> Any:
        """The object that is to hold its contents: one of the script's, or itself."""
        own = self._homes.get(id(saved))
        if own is not None:
            entry = self._given.entry(own)
            # An object that has copied from its state may also have kept that for something else.
            is_private = entry is not None and entry.depth and not getattr(own, "requires_grad", 0)
            if self._is_reconnecting and is_private and own is not live:
                return saved
            return own if _fits(saved, own, id(saved) in self.holders) else saved
        is_holder = id(saved) in self.holders
        if self._is_named:
            is_free = id(live) in self._vacant and id(saved) not in self._views
        else:
            is_free = (
                is_holder
                or not attributes.are_everything(type(saved))
                or attributes.are_all_pickled(type(saved))
            )
        is_free = is_free or (is_holder and isinstance(saved, tuple) and isinstance(live, tuple))
        if not is_free or id(live) in self._taken or not _fits(saved, live, is_holder):
            return saved
        self._taken.add(id(live))
        return live

    def _fill_tensor(self, saved: Any, live: Any, path: Path) -> Any:
        if id(saved) in self._views:
            base, size, offset, stride = self._views[id(saved)]
            if base not in self._storages:
                self._storages[base] = torch.UntypedStorage(size, device=saved.device)
            saved.data = tensors.view(self._storages[base], offset, stride, saved.detach())
        if live is saved:
            return saved
        is_named = id(saved) in self._homes
        if id(saved) in self._moved:
            live.data = saved.detach()
        elif tensors.storage(live) in self._module_storages:
            # The module has loaded it, and nothing else may write there.
            is_alias = (
                tensors.storage(saved),
                tensors.memory(live).data_ptr(),
            ) in self._module_tensors
            is_alias = is_alias or (is_named and tensors.are_equal(saved, live))
            return live if is_alias or isinstance(live, torch.nn.Parameter) else saved
        elif live.is_leaf and live.requires_grad and (is_named or not self._is_named):
            # An optimizer holds this very tensor, so no other will do.
            if saved.shape != live.shape:
                raise MismatchError(
                    f"{dotted(path)} has shape {list(saved.shape)} there, and "
                    f"{list(live.shape)} here"
                )
            tensors.write(saved, live)
        elif tensors.is_alike(saved, live) and (is_named or self._claim(saved, live)):
            tensors.write(saved, live)
        else:
            return saved
        if live.is_leaf and live.requires_grad != saved.requires_grad and self._is_named:
            live.requires_grad_(saved.requires_grad)
        return live

    def _claim(self, saved: Any, live: Any) -> bool:
        """Whether a tensor that merely lies in its place can take its values."""
        place = tensors.place(live)
        is_free = place not in self._taken and live.requires_grad == saved.requires_grad
        if place is not None:
            self._taken.add(place)
            is_free = is_free and (0 not in live.stride() or 0 in saved.stride())
        return is_free and type(live) is type(saved)

    def _fill_object(self, saved: Any, target: Any, live: Any, path: Path) -> Any:
        if isinstance(saved, tuple | frozenset):
            return self._fill_frozen(saved, target, live, path)
        if isinstance(saved, types.MethodType | types.BuiltinMethodType):
            owner = self.fill(saved.__self__, None, path)
            return saved if owner is saved.__self__ else getattr(owner, saved.__name__)
        if isinstance(saved, functools.partial):
            state = self.fill((saved.func, saved.args, saved.keywords), None, path)
            target.__setstate__((*state, vars(saved)))
            return target
        if generators.is_generator(saved):
            if target is not saved:
                generators.copy_state(saved, target)
            return target
        if isinstance(saved, dict):
            self._fill_dict(saved, target, live, path)
        elif isinstance(saved, list | set | collections.deque):
            self._fill_collection(saved, target, live, path)
        elif not attributes.are_everything(type(saved)):
            return target if target is not saved and _fill_native(saved, target) else saved
        if type(saved) is type(target):
            self._fill_attributes(saved, target, live, path)
        return target

    def _fill_items(self, saved: Any, live: Any, path: Path) -> list[Any]:
        if ATOMS.issuperset(map(type, saved)):
            return list(saved)
        return [self.fill(item, _child(live, n), (*path, n)) for n, item in enumerate(saved)]

    def _fill_frozen(self, saved: Any, target: Any, live: Any, path: Path) -> Any:
        items = self._fill_items(saved, live, path)
        if _are_same(items, target):
            return target
        if _are_same(items, saved):
            return saved
        kind: Any = type(target)
        base: Any = tuple if isinstance(saved, tuple) else frozenset
        try:
            return base.__new__(kind, items)
        except TypeError:  # Such as what `torch.max` returns.
            return kind(items)

    def _fill_collection(self, saved: Any, target: Any, live: Any, path: Path) -> None:
        items = self._fill_items(saved, live, path)
        if not _are_same(items, target):
            base: Any = next(
                one for one in (list, set, collections.deque) if isinstance(target, one)
            )
            base.clear(target)
            (base.update if base is set else base.extend)(target, items)

    def _fill_dict(self, saved: Any, target: Any, live: Any, path: Path) -> None:
        keys = self._fill_items(list(saved), None, path)
        items = [
            self.fill(item, _child(live, key), (*path, _shown(key))) for key, item in saved.items()
        ]
        if _are_same(keys, target) and _are_same(items, target.values()):
            return
        # A subclass may forbid changes. What else it does on them comes with its attributes.
        base: Any = next(one for one in _DICTS if isinstance(target, one))
        base.clear(target)
        setter = base.__setitem__ if type(saved) is type(target) else operator.setitem
        for key, item in zip(keys, items, strict=True):
            setter(target, key, item)

    def _fill_attributes(self, saved: Any, target: Any, live: Any, path: Path) -> None:
        before = attributes.of(live) if type(live) is type(saved) else {}
        held, own = attributes.of(saved), attributes.of(target)
        left_out = set() if target is saved else attributes.left_out(target)
        for name, item in held.items():
            if item is not None or name not in left_out:
                result = self.fill(item, before.get(name), (*path, name))
                if name not in own or result is not own[name]:
                    attributes.put(target, name, result)
        for name in own.keys() - held.keys() - left_out:
            attributes.remove(target, name)


def _shown(key: Any) -> str:
    """An optimizer's keys are tensors. Printing one takes a millisecond, and waits for its GPU."""
    return "(a tensor)" if isinstance(key, torch.Tensor) else str(key)


def _fits(saved: Any, own: Any, is_holder: bool) -> bool:
    if isinstance(saved, torch.Tensor):
        return isinstance(own, torch.Tensor)
    if isinstance(saved, collections.deque) and saved.maxlen != getattr(own, "maxlen", None):
        return False
    return isinstance(own, type(saved)) if is_holder else type(own) is type(saved)


def _are_same(items: list[Any], others: Any) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


def _fill_native(saved: Any, live: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if isinstance(saved, bytearray | array.array):
        live[:] = saved
    elif isinstance(saved, io.BytesIO | io.StringIO):
        live.__setstate__(saved.__getstate__())
    elif numpy and isinstance(saved, numpy.ndarray):
        if (saved.shape, saved.dtype) != (live.shape, live.dtype):
            return False
        if not live.flags.writeable:
            return bool(saved.tobytes() == live.tobytes())
        live[...] = saved
    else:
        return False
    return True


def _load(saved: Saved, live: Any, where: str) -> None:
    is_optimizer = isinstance(live, torch.optim.Optimizer)
    is_scheduler = isinstance(live, torch.optim.lr_scheduler.LRScheduler)
    # These two load another class's state without a word.
    if not is_stateful(live) or (
        (is_optimizer or is_scheduler) and type(live).__name__ != saved.kind
    ):
        raise MismatchError(_other_kind(where, saved.kind, live))
    try:
        if loaders.is_loader(live):
            loaders.load(live, saved.state, saved.extra or [], where)
        elif zero.is_zero(live):
            zero.load(live, saved.state)
        else:
            live.load_state_dict(saved.state)
    except (torch.distributed.DistError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, LookupError, TypeError, AssertionError) as error:
        raise MismatchError(f"{where} cannot load its state ({one_line(error)})") from error
    if is_optimizer:
        _check_moments(live, where)


def _check_moments(optimizer: Any, where: str) -> None:
    for parameter, state in optimizer.state.items():
        for name in ("exp_avg", "momentum_buffer", "square_avg"):
            moment = state.get(name) if isinstance(state, dict) else None
            is_stock = type(optimizer).__module__.startswith("torch.optim.")
            if is_stock and moment is not None and moment.shape != parameter.shape:
                raise MismatchError(
                    f"{where} has state of shape {list(moment.shape)} there, for a parameter "
                    f"of shape {list(parameter.shape)} here"
                )


def _other_kind(where: str, kind: str, live: Any) -> str:
    return f"{where} is of class {kind} there, and {type(live).__name__} here"


def _child(live: Any, key: Any) -> Any:
    if isinstance(live, dict):
        return live.get(key)
    fits = isinstance(live, list | tuple) and isinstance(key, int) and 0 <= key < len(live)
    return live[key] if fits else None
