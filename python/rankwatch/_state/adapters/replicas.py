"""Finds the parameters that DDP or a DTensor's placement declares replicated, and their state."""

import collections
import contextlib
from typing import Any, NamedTuple

import torch.distributed as dist

from ..._runtime import data_parallel
from ..._runtime.save_guard import steps
from ..serialize import shards, tensors
from . import optimizers, trained, zero

Ranks = tuple[int, ...]


class Kind(NamedTuple):
    """Tensors are compared kind by kind, so one that is each rank's own does not hide the rest."""

    members: Ranks
    #: `TRAINED`, `FROZEN`, or an optimizer's name with a key of its state.
    label: str


TRAINED, FROZEN = "trained", "frozen"


def find(survey: trained.Survey) -> dict[Kind, dict[str, Any]]:
    """Each kind's local tensors, by their names."""
    found: dict[Kind, dict[str, Any]] = collections.defaultdict(dict)
    by_ddp, by_placement = _declared_by_ddp(survey), _Placements()

    def add(label: str, name: str, tensor: Any, members: Ranks) -> Ranks:
        members = by_placement.members(tensor) if shards.is_dtensor(tensor) else members
        if len(members) > 1 and (local := tensors.memory(tensor)) is not None and local.numel():
            found[Kind(members, label)][name] = local
        return members

    holders = {
        key: add(TRAINED if one.requires_grad else FROZEN, name, one, by_ddp.get(key, ()))
        for key, (name, one) in survey.parameters.items()
    }
    for name, optimizer in survey.optimizers:
        # Another library's state may be each rank's own, and yet begin at zero on all.
        is_telling = _is_torchs(optimizer) or id(optimizer) in steps.stepped()
        if is_telling and not zero.is_zero(optimizer):
            for owner, prefix, key, tensor in trained.state_of(name, optimizer):
                if members := holders.get(id(owner)):
                    add(f"{name}.{key}", f"{prefix}{key}", tensor, members)
    return found


def circumstances() -> Any:
    """What `find` depends on, besides the State."""
    ddps = [(id(ddp), uses_join(ddp), steps.reductions(ddp) > 0) for ddp in data_parallel.ddps()]
    return ddps, steps.stepped(), is_averaged()


def uses_join(ddp: Any) -> bool:
    """Ranks that run out of batches make fewer steps, so their optimizers part for good."""
    return bool(ddp._join_config.enable)


def is_averaged() -> bool:
    hooks = (hook for ddp in data_parallel.ddps() for hook in getattr(ddp, "_comm_hooks", ()))
    is_local = any(type(state).__name__ == "PostLocalSGDState" for _, state in hooks)
    return is_local or data_parallel.has_averager()


def ranks_of(ddp: Any) -> Ranks:
    """Empty once its group has been destroyed."""
    with contextlib.suppress(KeyError, ValueError, RuntimeError):
        return tuple(sorted(dist.get_process_group_ranks(ddp.process_group)))
    return ()


def reduced_by(ddp: Any) -> list[Any]:
    """Its parameters, frozen or not, less those that it is told to ignore."""
    # DDP itself spells the name of the outermost module's own parameter with a dot in front.
    ignored = {name.removeprefix(".") for name in ddp.parameters_to_ignore}
    named = list(ddp.module.named_parameters(remove_duplicate=False))
    skipped = {id(parameter) for name, parameter in named if name in ignored}
    return list({id(one): one for _, one in named if id(one) not in skipped}.values())


def _declared_by_ddp(survey: trained.Survey) -> dict[int, Ranks]:
    """By the ids of parameters. The newest wrapper has the last word."""
    declared: dict[int, Ranks] = {}
    owners = (one for _, one in survey.optimizers if optimizers.is_stock(one))
    stepped = {id(one) for owner in owners for one in optimizers.parameters(owner)}
    for ddp in data_parallel.ddps():
        keys = list(map(id, reduced_by(ddp)))
        # A copy that is not trained, such as a moving average, may be kept up by one rank alone.
        if steps.reductions(ddp) or not stepped.isdisjoint(keys):
            declared |= dict.fromkeys(keys, () if uses_join(ddp) else ranks_of(ddp))
    return declared


def _is_torchs(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


class _Placements:
    def __init__(self) -> None:
        self._known: dict[Any, Ranks] = {}

    def members(self, dtensor: Any) -> Ranks:
        """The ranks that have the same shard as this one."""
        mesh = dtensor.device_mesh
        copied = tuple(placement.is_replicate() for placement in dtensor.placements)
        if (key := (id(mesh), copied)) not in self._known:
            self._known[key] = ()
            if any(copied) and (place := mesh.get_coordinate()) is not None:
                index = tuple(slice(None) if copied[dim] else at for dim, at in enumerate(place))
                self._known[key] = tuple(sorted(mesh.mesh[index].flatten().tolist()))
        return self._known[key]
