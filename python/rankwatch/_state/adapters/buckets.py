"""Keeps the order of DDP's gradient buckets.

After its first backward pass, DDP regroups the gradients in the order that they arrived. With three
or more ranks a gradient's place in its bucket decides the order of its sum, so a new DDP must be
brought to the same grouping before its first real step.
"""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..._util.warn import warn_once
from ..serialize import shards
from . import objects

#: For each DDP, by the place of its first parameter in the State: its parameters' order.
Orders = dict[int, list[int]]


class Recorder:
    def __init__(self) -> None:
        self._pending: dict[int, weakref.ref[Any]] | None = None
        self._orders: Orders = {}

    def orders(self, values: dict[str, Any]) -> Orders:
        if self._pending is None:
            self._pending = {key: weakref.ref(ddp) for key, ddp in _find(values).items()}
        for key, reference in list(self._pending.items()):
            if (ddp := reference()) is not None and _regroup(ddp):
                numbers = {
                    id(parameter): number for number, parameter in enumerate(ddp.parameters())
                }
                buckets = ddp.reducer._get_zeros_like_grad_buckets()
                self._orders[key] = [
                    numbers[id(parameter)] for one in buckets for parameter in one.parameters()
                ]
                del self._pending[key]
        return self._orders


def replay(orders: Orders, values: dict[str, Any]) -> None:
    """Runs the script's gradient hooks, so it comes before the values are loaded."""
    found = _find(values) if orders else {}
    for key, order in orders.items():
        ddp = found.get(key)
        if ddp is None:
            warn_once(
                "State() came before DistributedDataParallel(), so the first resumed step may "
                "round differently. For identical results, make the State afterwards."
            )
        elif not _regroup(ddp):
            parameters = list(ddp.parameters())
            if sorted(order) == _reduced(ddp):
                _backward(ddp, [parameters[number] for number in order])


def _reduced(ddp: Any) -> list[int]:
    named = enumerate(ddp.module.named_parameters())
    return [
        n
        for n, (name, parameter) in named
        if parameter.requires_grad and name not in ddp.parameters_to_ignore
    ]


def sparse_weights(modules: Iterable[Any]) -> set[int]:
    """The ids of the parameters whose gradients are sparse."""
    tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    return {id(module.weight) for module in modules if isinstance(module, tables) and module.sparse}


def _backward(ddp: Any, parameters: list[Any]) -> None:
    gradients = [parameter.grad for parameter in parameters]
    sparse = sparse_weights(ddp.modules())
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    for parameter in parameters:
        parameter.grad = None
        zeros = torch.zeros_like(parameter)
        parameter.backward(zeros.to_sparse(1) if id(parameter) in sparse else zeros)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    _regroup(ddp)


def _regroup(ddp: Any) -> bool:
    """Does now what the next forward pass would do. False if no backward pass has run."""
    if not ddp._has_rebuilt_buckets and ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
    return bool(ddp._has_rebuilt_buckets)


def _find(values: dict[str, Any]) -> dict[int, Any]:
    """By parameters, since State may hold the module inside a DDP, or a wrapper around it."""
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() < 3:
        return {}
    tensors = [tensor for _, tensor in objects.live_tensors(values)]
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    modules = [value for value in values.values() if isinstance(value, torch.nn.Module)]
    ddps = [
        module
        for one in modules
        for module in one.modules()
        if isinstance(module, DistributedDataParallel)
    ]
    covered = {id(parameter) for ddp in ddps for parameter in ddp.parameters()}
    if all(
        id(tensor) in covered or not tensor.requires_grad or shards.is_dtensor(tensor)
        for tensor in tensors
    ):
        return dict(_placed(ddps, places))
    found = _placed({*ddps, *in_process()}, places)
    if len(dict(found)) < len(found):
        # One is garbage, and ranks would disagree on whether it is still there.
        del found
        gc.collect()
        found = _placed({*ddps, *in_process()}, places)
    return dict(found)


def in_process() -> list[Any]:
    """Slow, and blind to what `gc.freeze` has put away."""
    kinds = [DistributedDataParallel]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    return [
        referrer
        for referrer in gc.get_referrers(*kinds)
        if type(referrer) in kinds and "reducer" in vars(referrer)
    ]


def _placed(ddps: Iterable[Any], places: dict[int, int]) -> list[tuple[int, Any]]:
    """Those whose grouping matters, in the same order on all ranks."""
    found = []
    for ddp in ddps:
        regroups = not (ddp.static_graph or ddp.find_unused_parameters)
        known = [places[id(parameter)] for parameter in ddp.parameters() if id(parameter) in places]
        if known and regroups and ddp.process_group.size() >= 3:
            found.append((min(known), ddp))
    return sorted(found, key=lambda pair: pair[0])
