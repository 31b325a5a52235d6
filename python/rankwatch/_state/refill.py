"""Puts saved values into the script's own objects, so that its other names for them stay good."""

import collections
import enum
import sys
import types
from typing import Any

import torch

from . import generators, loaders, shards, zero
from .errors import Misfit, one_line
from .objects import ATOMS, Path, children, dotted, is_stateful, step
from .skeleton import Saved

#: In the place of a saved value: the script's own stays.
AFRESH = object()


def refill(values: dict[str, Any], saved: dict[str, Any], rebound: list[str]) -> None:
    """The objects first given for the `rebound` keywords had been replaced, and are left alone."""
    filler = _Filler()
    filler.load_objects(saved, values, ())
    for name, value in saved.items():
        live = values.get(name)
        is_replaced = name in rebound and id(value) not in filler.holders
        if value is not AFRESH:
            values[name] = value if is_replaced else filler.fill(value, live, (name,))


class _Filler:
    def __init__(self) -> None:
        #: The saved objects that are, or hold, something that only the script can make.
        self.holders: set[int] = set()
        self._visited: set[int] = set()
        #: What each saved object has become.
        self._results: dict[int, Any] = {}
        #: Live objects and addresses that are spoken for. One may be given under two names that
        #: have since come to differ, as in `best=model.state_dict()`.
        self._filled: set[int] = set()
        self._module_storages: set[int] = set()
        self._module_tensors: dict[int, int] = {}

    def load_objects(self, saved: Any, live: Any, path: Path) -> bool:
        if isinstance(saved, Saved):
            _load(saved, live, dotted(path))
            if isinstance(live, torch.nn.Module):
                self._claim(saved.state, live.state_dict())
        if isinstance(saved, Saved) or saved is AFRESH:
            self.holders.add(id(saved))
        elif id(saved) not in self._visited:
            self._visited.add(id(saved))
            for key, child in children(saved).items():
                if self.load_objects(child, _child(live, key), (*path, step(saved, key))):
                    self.holders.add(id(saved))
        return id(saved) in self.holders

    def _claim(self, saved: dict[str, Any], live: dict[str, Any]) -> None:
        for key, tensor in live.items():
            if (local := _memory(tensor)) is not None:
                self._module_storages.add(local.untyped_storage().data_ptr())
                self._module_tensors[id(saved.get(key))] = local.data_ptr()

    def fill(self, saved: Any, live: Any, path: Path) -> Any:
        if isinstance(saved, Saved) and id(saved) not in self.holders:
            self.load_objects(saved, live, path)  # It lies inside an object.
        if isinstance(saved, Saved) or saved is AFRESH:
            return live
        if is_stateful(live) and saved is not None:
            if type(saved) is not type(live):
                raise Misfit(_other_kind(dotted(path), type(saved).__name__, live))
            # It lies inside an object that was pickled whole.
            _load(Saved(type(saved).__name__, saved.state_dict()), live, dotted(path))
            return live
        if type(saved) in ATOMS:
            return saved
        if id(saved) not in self._results:
            self._results[id(saved)] = saved
            if isinstance(saved, torch.Tensor):
                self._results[id(saved)] = self._fill_tensor(saved, live, path)
            elif isinstance(saved, tuple):
                self._results[id(saved)] = self._fill_tuple(saved, live, path)
            elif id(saved) in self.holders or (
                type(saved) is type(live) and id(live) not in self._filled
            ):
                self._filled.add(id(live))
                self._results[id(saved)] = live
                if not self._fill_object(saved, live, path):
                    self._results[id(saved)] = saved
        return self._results[id(saved)]

    def _fill_tuple(self, saved: Any, live: Any, path: Path) -> Any:
        if not isinstance(live, tuple | list) or not children(saved):
            return saved
        items = [self.fill(it, _child(live, n), (*path, n)) for n, it in enumerate(saved)]
        kind = type(live if id(saved) in self.holders else saved)
        return getattr(kind, "_make", kind)(items)

    def _fill_object(self, saved: Any, live: Any, path: Path) -> bool:
        numpy = sys.modules.get("numpy")
        if isinstance(saved, dict):
            items = {k: self.fill(it, _child(live, k), (*path, str(k))) for k, it in saved.items()}
            live.clear()
            for key, item in items.items():
                live[key] = item
        elif isinstance(saved, list):
            live[:] = [self.fill(it, _child(live, n), (*path, n)) for n, it in enumerate(saved)]
        elif isinstance(saved, set):
            live.clear()
            live.update(saved)
        elif isinstance(saved, collections.deque) and saved.maxlen == live.maxlen:
            live.clear()
            live.extend(saved)
        elif generators.is_generator(saved):
            generators.copy_state(saved, live)
        elif numpy and type(saved) is numpy.ndarray:
            if (saved.shape, saved.dtype) != (live.shape, live.dtype) or not live.flags.writeable:
                return False
            live[...] = saved
        elif _is_its_attributes(saved):
            self._fill_object(vars(saved), vars(live), path)
        else:
            return False
        return True

    def _fill_tensor(self, saved: Any, live: Any, path: Path) -> Any:
        local = _memory(live)
        if local is None or _memory(saved) is None:
            return saved
        if local.untyped_storage().data_ptr() in self._module_storages:
            is_alias = self._module_tensors.get(id(saved)) == local.data_ptr()
            return live if is_alias or isinstance(live, torch.nn.Parameter) else saved
        if live.is_leaf and live.requires_grad:
            # An optimizer holds this very tensor, so no other will do.
            if saved.shape != live.shape:
                raise Misfit(
                    f"{dotted(path)} has shape {list(saved.shape)} there, and "
                    f"{list(live.shape)} here"
                )
        elif _form(saved) != _form(live) or local.data_ptr() in self._filled or live.is_inference():
            return saved
        self._filled.add(local.data_ptr())
        with torch.no_grad():
            return live.copy_(saved)


def _load(saved: Saved, live: Any, where: str) -> None:
    is_optimizer = isinstance(live, torch.optim.Optimizer)
    is_scheduler = isinstance(live, torch.optim.lr_scheduler.LRScheduler)
    # These two load another class's state without a word.
    if not is_stateful(live) or (
        (is_optimizer or is_scheduler) and type(live).__name__ != saved.kind
    ):
        raise Misfit(_other_kind(where, saved.kind, live))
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
        raise Misfit(f"{where} cannot load its state ({one_line(error)})") from error
    if is_optimizer:
        _check_moments(live, where)


def _check_moments(optimizer: Any, where: str) -> None:
    for parameter, state in optimizer.state.items():
        for name in ("exp_avg", "momentum_buffer", "square_avg"):
            moment = state.get(name) if isinstance(state, dict) else None
            is_stock = type(optimizer).__module__.startswith("torch.optim.")
            if is_stock and moment is not None and moment.shape != parameter.shape:
                raise Misfit(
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


def _memory(value: Any) -> Any:
    """The ordinary tensor that holds this one's data, if there is one."""
    local = value._local_tensor if shards.is_dtensor(value) else value
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and not local.is_nested
    return local if is_plain and local.layout is torch.strided and not local.is_meta else None


def _form(tensor: Any) -> tuple[Any, ...]:
    placements = getattr(tensor, "placements", None)
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        placements,
    )


def _is_its_attributes(value: Any) -> bool:
    """Whether `vars(value)` is all there is to it, as with a dataclass."""
    kind: Any = type(value)
    if kind is types.SimpleNamespace:
        return True
    return (
        hasattr(value, "__dict__")
        and not isinstance(value, enum.Enum)
        and kind.__new__ is object.__new__
        and kind.__reduce__ is object.__reduce__
        and kind.__reduce_ex__ is object.__reduce_ex__
        and getattr(kind, "__getstate__", None) is getattr(object, "__getstate__", None)
        and not hasattr(kind, "__setstate__")
        and not getattr(kind, "__slots__", ())
    )
