"""Keeps the gradients that are pending at a commit, as between two steps of an accumulation."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import MismatchError, NotKept
from ..serialize import shards, tensors
from . import buckets, modules
from .given import Given
from .objects import Path
from .spent import SpentGradients

_GRAD = operator.attrgetter("grad")
#: For parameters that have resumed after a step: whether the gradient that it used came back too.
_CARRIED: Any = WeakIdKeyDictionary()


class Recorder:
    def __init__(self, given: Given, spent: SpentGradients) -> None:
        self._given, self._spent = given, spent
        #: The script adds to gradients that a step has used, so commits keep those too.
        self._carries: bool | None = None
        self._known = set(map(id, given.leaves.values()))

    def take(self, watches: dict[Path, modules.Watch], variables: list[Any]) -> dict[str, Any]:
        """Its part of the context. `variables` are those that the commit holds as they are."""
        leaves, owners = self._leaves(watches, variables)
        self._check_zeroing()
        with torch._C.DisableTorchFunctionSubclass():
            found = zip(leaves.items(), map(_GRAD, leaves.values()), strict=True)
            holding = {key: leaf for (key, leaf), gradient in found if gradient is not None}
        spent = {} if self._carries else self._spent.leave_out(holding)
        pending = {key: _pending(key, leaf) for key, leaf in holding.items() if key not in spent}
        sharded = {id(module): module for watch in watches.values() for module in watch.sharded}
        if unreduced := list(_unreduced(sharded.values())):
            keys = {id(leaf): key for key, leaf in leaves.items()}
            for parameter, stage, gradient in unreduced:
                pending[f"{keys[id(parameter)]} {stage}"] = gradient
        return {"gradients": pending, "spent": spent, "owners": owners, "carries": self._carries}

    def _leaves(
        self, watches: dict[Path, modules.Watch], variables: list[Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """All by key, and for each new one: itself, or its module's name and its own."""
        new = {id(one): (one, one) for one in variables if one.is_leaf}
        for root, watch in watches.items():
            if not self._known.issuperset(watch.parameter_ids):
                new |= {id(one): (one, (root, name)) for name, one in watch.parameters.items()}
        pairs = [pair for key, pair in new.items() if key not in self._known]
        keyed = {f"+{number}": pair for number, pair in enumerate(pairs)}
        leaves = self._given.leaves | {key: leaf for key, (leaf, _) in keyed.items()}
        return leaves, {key: owner for key, (_, owner) in keyed.items()}

    def _check_zeroing(self) -> None:
        if self._carries is None:
            self._carries = any(map(_CARRIED.get, self._given.leaves.values()))
        if (carried := self._spent.carried) is None:
            return
        if _CARRIED.get(carried) is False:
            names = (key for key, leaf in self._given.leaves.items() if leaf is carried)
            raise NotKept(
                f"the gradient of {next(names, 'a parameter')} was not zeroed between two steps of "
                "its optimizer, and this job has resumed from a commit that left it out before "
                "that was known. Call optimizer.zero_grad() once for each step. If gradients are "
                "meant to add up over steps, add them up in tensors of the State."
            )
        self._carries = True


def _pending(key: str, leaf: Any) -> Any:
    if leaf.grad.shape != leaf.shape:
        raise NotKept(
            f"State cannot keep the pending gradient of {key}, which has another shape than its "
            "parameter. Commit after the optimizer's step."
        )
    return leaf.grad.detach() if leaf.grad.requires_grad else leaf.grad


def _groups(sharded: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """FSDP2's groups of parameters, each with its module."""
    for module in sharded:
        state = module._get_fsdp_state()
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            if group is not None:
                yield module, group


def _unreduced(sharded: Iterable[Any]) -> Iterator[tuple[Any, str, Any]]:
    """What FSDP2 holds after a backward pass that was told not to communicate, or only in part."""
    for _, group in _groups(sharded):
        if group._partial_reduce_output is not None:
            yield group.fsdp_params[0].sharded_param, "partial", group._partial_reduce_output
            # Newer versions of torch drop any part of that buffer whose place they do not know.
            for member, place in getattr(group, "_partial_reduce_output_layout", {}).items():
                yield member.sharded_param, "place", torch.tensor(place, device="cpu")
        for member in group.fsdp_params:
            gradient = member.unsharded_accumulated_grad
            if gradient is None and hasattr(member, "_unsharded_param"):
                gradient = member._unsharded_param.grad
            if gradient is not None:
                yield member.sharded_param, "unsharded", gradient


def put_back(context: dict[str, Any], given: Given, fill: Callable[[Any], Any]) -> None:
    """After the values. A used gradient comes back as zeros, since None means something else."""
    pending, used = context["gradients"], set(context["spent"])
    leaves = dict(given.leaves)
    named = functools.cache(lambda root: modules.parameters(given.find(root)))
    for key, owner in context["owners"].items():
        leaf = named(owner[0]).get(owner[1]) if isinstance(owner, tuple) else fill(owner)
        if leaf is not None:
            leaves[key] = leaf
    # A new parameter may have gone into an old one, and then its key counts.
    keys = {id(leaf): key for key, leaf in leaves.items()}
    leaves = {key: leaves[key] for key in keys.values()}
    parts = [entry.get() for entry in given.entries.values() if entry.is_stateful]
    sparse = buckets.sparse_weights(parts)
    _mark_used([leaf for key, leaf in leaves.items() if key in pending], parts)
    for key, leaf in leaves.items():
        if context["carries"] or key in used:
            _CARRIED[leaf] = key not in used
        if key in pending:
            _put_back_one(key, pending[key], leaf)
        elif key not in used:
            leaf.grad = None
        elif leaf.grad is None:
            zeros = torch.zeros_like(leaf)
            leaf.grad = zeros.to_sparse(1) if id(leaf) in sparse else zeros
        else:
            leaf.grad.detach().zero_()
    if pending:
        sharded = [part for part in parts if hasattr(part, "_get_fsdp_state")]
        _put_back_unreduced(pending, keys, sharded)


def _put_back_one(key: str, saved: Any, leaf: Any) -> None:
    if tensors.is_alike(saved, leaf.grad):
        tensors.write(saved, leaf.grad)
        return
    try:
        leaf.grad = saved if saved.dtype == leaf.dtype else saved.to(leaf.dtype)
    except RuntimeError as error:
        raise MismatchError(f"the pending gradient of {key} does not fit it") from error


def _mark_used(leaves: list[Any], parts: list[Any]) -> None:
    """Under `no_sync`, DDP notes which parameters got gradients, and later reduces only those."""
    if not leaves or not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return
    kind = torch.nn.parallel.DistributedDataParallel
    known = [part for part in parts if isinstance(part, kind)]
    ddps = [ddp for ddp in known if not ddp.require_forward_param_sync]
    ddps += [] if known else buckets.in_process()
    noted = {id(one) for ddp in ddps if ddp.find_unused_parameters for one in ddp.parameters()}
    for leaf in leaves:
        if id(leaf) in noted and leaf.requires_grad and not shards.is_dtensor(leaf):
            with torch.enable_grad():
                leaf.backward(torch.zeros_like(leaf))


def _put_back_unreduced(pending: dict[str, Any], keys: dict[int, str], sharded: list[Any]) -> None:
    for module, group in _groups(sharded):
        names = [keys.get(id(member.sharded_param)) for member in group.fsdp_params]
        if names:
            group._partial_reduce_output = pending.get(f"{names[0]} partial")
        places = [
            (member, tuple(pending[f"{name} place"].tolist()))
            for member, name in zip(group.fsdp_params, names, strict=True)
            if f"{name} place" in pending
        ]
        if places:
            group._partial_reduce_output_layout = dict(sorted(places, key=operator.itemgetter(1)))
        held = [pending.get(f"{name} unsharded") for name in names]
        if any(gradient is not None for gradient in held):
            # FSDP2 expects that a parameter with such a gradient has been gathered before.
            module.unshard()
            module.reshard()
            for member, gradient in zip(group.fsdp_params, held, strict=True):
                if "unsharded_accumulated_grad" in vars(member):
                    member.unsharded_accumulated_grad = gradient
                else:  # Newer versions of torch let autograd add them up.
                    member._unsharded_param.grad = gradient
