"""Keeps what a module's `state_dict` leaves out: modes, frozen parameters and some buffers.

Of modes and of freezing, only what has changed since State() is kept. So a new job that starts with
other ones has its way.
"""

import operator
from itertools import chain
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..errors import NotKept
from ..serialize import shards, tensors
from . import wrappers

_TRAINING = operator.attrgetter("training")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_KEYS = operator.methodcaller("keys")
_DTYPE = operator.attrgetter("dtype")
#: These wrappers leave the keys of a `state_dict` as they were.
_UNSEEN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def by_prefix(root: Any) -> dict[str, Any]:
    """Each module by the prefix of its keys. An inner one wins over its wrapper."""
    return {
        "".join(f"{step}." for step in name.split(".") if step and step not in _UNSEEN): module
        for name, module in root.named_modules(remove_duplicate=False)
    }


def _held(parts: dict[str, Any], table: str) -> dict[str, Any]:
    return {
        prefix + name: tensor
        for prefix, module in parts.items()
        for name, tensor in getattr(module, table).items()
        if tensor is not None
    }


def _form(tensor: Any) -> Any:
    return None if torch.nn.parameter.is_lazy(tensor) else (tuple(tensor.shape), tensor.dtype)


def reshard(root: Any) -> None:
    """After a forward pass, FSDP2 may still show gathered parameters in the place of its own."""
    for module in root.modules():
        if hasattr(module, "_get_fsdp_state"):
            module.reshard()


class Baseline:
    """A module as State was given it."""

    def __init__(self, root: Any) -> None:
        parts = by_prefix(root)
        parameters = _held(parts, "_parameters")
        self.kinds = [type(module) for module in parts.values()]
        self.training = {prefix: module.training for prefix, module in parts.items()}
        self.requires_grad = {name: tensor.requires_grad for name, tensor in parameters.items()}
        held = parameters | _held(parts, "_buffers")
        self.forms = {name: _form(tensor) for name, tensor in held.items()}

    def is_built_like(self, other: "Baseline") -> bool:
        return (self.kinds, self.forms) == (other.kinds, other.forms)


class Watch:
    """Looks at one module at each commit. Names are worked out only after a change."""

    def __init__(self, root: Any, where: str, baseline: Baseline, is_loaded: bool) -> None:
        """`is_loaded` says that its own `load_state_dict` will get its own `state_dict`."""
        self.root, self.is_loaded = root, is_loaded
        self._where, self._baseline = where, baseline
        self.parameters: dict[str, Any] = {}
        self.parameter_ids: list[int] = []
        self._signature: Any = None
        self._record: dict[str, Any] = {}
        self._list()

    def _list(self) -> None:
        self._parts = by_prefix(self.root)
        everything = list(self.root.modules())
        self._modules = everything
        self._child_tables = [module._modules for module in everything]
        self._parameter_tables = [module._parameters for module in everything]
        self._buffer_tables = [module._buffers for module in everything]
        self._child_ids = list(map(id, _values(self._child_tables)))
        self._ddps = {
            prefix: module
            for prefix, module in self._parts.items()
            if isinstance(module, DistributedDataParallel)
        }
        self.sharded = [module for module in everything if hasattr(module, "_get_fsdp_state")]
        self.rnns = [module for module in everything if isinstance(module, torch.nn.RNNBase)]
        self._signature = None

    def take(self) -> dict[str, Any]:
        if list(map(id, _values(self._child_tables))) != self._child_ids:
            self._list()
        trained = [one for one in _values(self._parameter_tables) if one is not None]
        held = trained + [one for one in _values(self._buffer_tables) if one is not None]
        self.parameter_ids = list(map(id, trained))
        # Without this, each read of a DTensor's or a lazy parameter's would run Python code.
        with torch._C.DisableTorchFunctionSubclass():
            signature = (
                self.parameter_ids,
                list(map(_TRAINING, self._modules)),
                list(map(_REQUIRES_GRAD, trained)),
                list(map(torch.Tensor.size, held)),
                list(map(_DTYPE, held)),
                list(chain.from_iterable(map(_KEYS, self._buffer_tables))),
            )
        if signature != self._signature:
            self._learn()
            self._signature = signature
        buffers = {key: table[name] for key, table, name in self._unsaved}
        synced = {prefix: ddp.require_forward_param_sync for prefix, ddp in self._ddps.items()}
        return {**self._record, "buffers": buffers, "synced": synced}

    def _learn(self) -> None:
        now, baseline = Baseline(self.root), self._baseline
        self.parameters = _held(self._parts, "_parameters")
        self._unsaved = [
            (prefix + name, module._buffers, name)
            for prefix, module in self._parts.items()
            for name in sorted(module._non_persistent_buffers_set)
            if name in module._buffers
        ]
        buffers = _held(self._parts, "_buffers")
        self._record = {
            "layout": wrappers.layout(self.root, self._parts, self.parameters, buffers),
            "training": _changed(baseline.training, now.training),
            "requires_grad": _changed(baseline.requires_grad, now.requires_grad),
        }
        if not self.is_loaded:
            return
        odd = sorted(baseline.requires_grad.keys() ^ now.requires_grad.keys())
        odd += [key for key in now.forms if _split(key)[0] not in baseline.training]
        if odd and type(self.root).load_state_dict is torch.nn.Module.load_state_dict:
            raise NotKept(
                f"State cannot keep {self._where}, because {odd[0]} was added or removed after "
                "State(), and a script that starts again would not have the same model. Build "
                "the whole model before State(), and freeze the parts that join later."
            )
        held = self.parameters | buffers
        self._record["forms"] = {
            key: form
            for key, form in now.forms.items()
            if form and baseline.forms.get(key, ()) not in (form, None)
            if not shards.is_dtensor(held[key]) and key not in odd
        }
        self._record["removed"] = [
            key for key in baseline.forms if key not in now.forms and key not in odd
        ]


def _values(tables: list[Any]) -> Any:
    try:
        return list(chain.from_iterable(map(dict.values, tables)))
    except TypeError:  # A ScriptModule's are no dicts.
        return [value for table in tables for value in table.values()]


def _changed(before: dict[str, bool], now: dict[str, bool]) -> dict[str, bool]:
    return {key: flag for key, flag in now.items() if before.get(key, flag) != flag}


def _split(key: str) -> tuple[str, str]:
    prefix, dot, name = key.rpartition(".")
    return prefix + dot, name


def parameters(root: Any) -> dict[str, Any]:
    return _held(by_prefix(root), "_parameters") if isinstance(root, torch.nn.Module) else {}


def put_back(root: Any, record: dict[str, Any]) -> None:
    """Before its `load_state_dict`, which needs tensors of the right shapes."""
    if not isinstance(root, torch.nn.Module):
        return
    parts = by_prefix(root)
    modes = {prefix: module.training for prefix, module in parts.items()} | record["training"]
    for prefix, module in parts.items():
        if module.training != modes[prefix]:
            module.train(modes[prefix])  # Some do more than set the flag.
    weights = _held(parts, "_parameters")
    device = next((tensor.device for tensor in weights.values()), None)
    for key, (shape, dtype) in record.get("forms", {}).items():
        prefix, name = _split(key)
        if key in weights:
            weights[key].grad = None
            weights[key].data = weights[key].new_empty(shape, dtype=dtype)
        elif prefix in parts:
            there = getattr(parts[prefix]._buffers.get(name), "device", device)
            parts[prefix]._buffers[name] = torch.empty(shape, dtype=dtype, device=there)
    for prefix, name in map(_split, record.get("removed", ())):
        if prefix in parts:
            parts[prefix]._buffers[name] = None
    for key, flag in record["requires_grad"].items():
        if key in weights:
            weights[key].requires_grad_(flag)
    for key, saved in record.get("buffers", {}).items():
        prefix, name = _split(key)
        if prefix in parts:
            _put_back_buffer(parts[prefix], name, saved)
    for prefix, is_synced in record["synced"].items():
        if isinstance(parts.get(prefix), DistributedDataParallel):
            parts[prefix].require_forward_param_sync = is_synced


def _put_back_buffer(module: Any, name: str, saved: Any) -> None:
    if tensors.is_alike(saved, module._buffers.get(name)):
        tensors.write(saved, module._buffers[name])
    else:
        module._buffers[name] = saved
        module._non_persistent_buffers_set.add(name)
