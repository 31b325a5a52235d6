"""Keeps the order of DDP's gradient buckets.

After its first backward pass, DDP regroups the gradients in the order that they arrived. With three
or more ranks a gradient's place in its bucket decides the order of its sum, so a new DDP must be
brought to the same grouping before its first real step.
"""

import gc
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._warn import warn_once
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
                numbers = {id(it): number for number, it in enumerate(ddp.parameters())}
                buckets = ddp.reducer._get_zeros_like_grad_buckets()
                self._orders[key] = [numbers[id(it)] for one in buckets for it in one.parameters()]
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
            reduced = {id(it) for it in ddp._build_parameters_for_reducer()[0]}
            if sorted(order) == [n for n, it in enumerate(parameters) if id(it) in reduced]:
                _backward(ddp, [parameters[number] for number in order])


def _backward(ddp: Any, parameters: list[Any]) -> None:
    gradients = [it.grad for it in parameters]
    sparse = {
        id(it)
        for it, is_sparse in zip(*ddp._build_parameters_for_reducer(), strict=True)
        if is_sparse
    }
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
    places = {id(it): place for place, (_, it) in enumerate(objects.live_tensors(values))}
    found = _wrappers(places)
    if len(dict(found)) < len(found):
        # One is garbage, and ranks would disagree on whether it is still there.
        del found
        gc.collect()
        found = _wrappers(places)
    return dict(sorted(found, key=lambda it: it[0]))


def _wrappers(places: dict[int, int]) -> list[tuple[int, Any]]:
    kinds = [DistributedDataParallel]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    found = []
    for ddp in gc.get_referrers(*kinds):
        if type(ddp) not in kinds or "reducer" not in vars(ddp):
            continue
        regroups = not (ddp.static_graph or ddp.find_unused_parameters)
        known = [places[id(it)] for it in ddp.parameters() if id(it) in places]
        if known and regroups and ddp.process_group.size() >= 3:
            found.append((min(known), ddp))
    return found
