"""Keeps this rank's part of a model under FSDP1 or ZeRO stage 3, with no collective.

Both cut each parameter's flattened numbers into one run for each rank. The model's own
`state_dict` would gather those, or leave them out.
"""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..serialize import tensors
from . import flat, modules
from .wrappers import uncompiled

_EXTRA_STATE = "_extra_state"


class _Run(NamedTuple):
    """This rank's numbers of one parameter."""

    #: The sharder's tensor that holds them, and where.
    shard: Any
    offset: int
    length: int
    #: Of the whole parameter, and where they lie in its memory.
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    start: int

    def view(self) -> Any:
        return flat.local(self.shard).detach()[self.offset : self.offset + self.length]


def fsdp1_wrappers(root: Any) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return [module for module in root.modules() if isinstance(module, kind)]


class FlatWeights:
    """Its keys are those of the model's `state_dict` without any wrapper."""

    def __init__(self, module: Any, release: Callable[[], None] | None = None) -> None:
        """`release` frees the parameters that ZeRO has gathered."""
        #: A commit finds it here, and keeps its modes and its other buffers.
        self.module = module
        parts = [(uncompiled(prefix), part) for prefix, part in modules.by_prefix(module).items()]
        runs = dict(_runs(module, parts))
        # In a function, the searches through a State's values do not come upon these.
        self._plan: Callable[[], tuple[list[Any], dict[str, _Run]]] = lambda: (parts, runs)
        self._release = release or (lambda: _release_fsdp1(module))

    def shards(self) -> dict[str, Any]:
        return {key: run.view() for key, run in self._plan()[1].items()}

    def state_dict(self) -> dict[str, Any]:
        parts, runs = self._plan()
        held, buffers = self.shards(), []
        for prefix, part in parts:
            for name, parameter in part._parameters.items():
                is_whole = parameter is not None and not flat.is_shard(parameter)
                if is_whole and prefix + name not in runs:
                    held[prefix + name] = parameter.detach()
            for name, buffer in part._buffers.items():
                if buffer is not None and name not in part._non_persistent_buffers_set:
                    held[prefix + name] = buffer.detach()
                    buffers.append(prefix + name)
            if type(part).get_extra_state is not torch.nn.Module.get_extra_state:
                held[prefix + _EXTRA_STATE] = part.get_extra_state()
                buffers.append(prefix + _EXTRA_STATE)
        places = {key: (run.shape, run.stride, run.start) for key, run in runs.items()}
        return {"held": held, "places": places, "buffers": buffers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self.state_dict()
        if state.keys() != own.keys():
            raise ValueError("it was not sharded by FSDP1 or ZeRO stage 3, as it is here")
        if odd := sorted(state["held"].keys() ^ own["held"].keys()):
            raise ValueError(f"only one of the two models has {odd[0]}")
        kept = {key: one for key, one in own["held"].items() if not key.endswith(_EXTRA_STATE)}
        for key, tensor in kept.items():
            is_placed = state["places"].get(key) == own["places"].get(key)
            if not is_placed or state["held"][key].shape != tensor.shape:
                raise ValueError(f"{key} has another shape, or is sharded in another way")
        self._release()
        for key, tensor in kept.items():
            tensors.write(state["held"][key], tensor)
        for prefix, part in self._plan()[0]:
            if prefix + _EXTRA_STATE in own["held"]:
                part.set_extra_state(state["held"][prefix + _EXTRA_STATE])


def _runs(root: Any, parts: list[tuple[str, Any]]) -> Iterator[tuple[str, _Run]]:
    found: dict[int, dict[str, _Run]] = {}
    for wrapper in fsdp1_wrappers(root):
        for owner, name, run in _fsdp1_runs(wrapper._handle) if wrapper._handle else ():
            found.setdefault(id(owner), {})[name] = run
    for prefix, part in parts:
        yield from ((prefix + name, run) for name, run in found.get(id(part), {}).items())
        for name, parameter in part._parameters.items():
            if hasattr(parameter, "ds_tensor"):
                yield prefix + name, _zero_run(parameter)


def _fsdp1_runs(handle: Any) -> Iterator[tuple[Any, str, _Run]]:
    whole, runs = handle.flat_param, {}
    forms = zip(whole._shapes, whole._strides, whole._shard_param_infos, strict=True)
    for info, (shape, stride, own) in zip(whole._param_infos, forms, strict=True):
        offset, length = own.offset_in_shard or 0, own.numel_in_shard or 0
        run = _Run(whole, offset, length, tuple(shape), stride, own.intra_param_start_idx or 0)
        runs[id(info.module), info.param_name] = run
        yield info.module, info.param_name, run
    for tied in whole._shared_param_infos:
        yield tied.module, tied.param_name, runs[id(tied.prim_module), tied.prim_param_name]


def _zero_run(parameter: Any) -> _Run:
    """The last ranks' partitions end in padding."""
    size, shape = parameter.ds_tensor.ds_numel, tuple(parameter.ds_shape)
    start = size * torch.distributed.get_rank(parameter.ds_process_group)
    length = min(max(parameter.ds_numel - start, 0), size)
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return _Run(parameter, 0, length, shape, stride, start)


def _release_fsdp1(root: Any) -> None:
    """After a forward pass with no backward one, FSDP1 would use what it gathered then."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    for wrapper in fsdp1_wrappers(root):
        handle = wrapper._handle
        has_run = handle is not None and hasattr(handle.flat_param, "_local_shard")
        if has_run and handle.uses_sharded_strategy and not handle.needs_unshard():
            _reshard(wrapper, handle, True)
