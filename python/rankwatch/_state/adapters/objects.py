"""Finds the stateful objects and the tensors among a State's values."""

from collections.abc import Iterator
from typing import Any

import torch

from ..._format import Saved
from ..serialize import shards
from . import loaders, zero

#: The keys and positions that lead to a value, as torch.distributed.checkpoint spells them.
Path = tuple[str | int, ...]

ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def is_stateful(value: Any) -> bool:
    if isinstance(value, type):
        return False
    if loaders.is_loader(value):
        return True
    # A dict that makes up attributes is no stateful object, but a wrapper that forwards them is.
    owner = type(value) if isinstance(value, dict) else value
    try:
        save, load = getattr(owner, "state_dict", None), getattr(owner, "load_state_dict", None)
    except LookupError:  # From a `__getattr__` that looks in a dict.
        return False
    return callable(save) and callable(load)


def children(value: Any) -> dict[Any, Any]:
    """What a dict, list or tuple holds, unless that is only numbers and strings."""
    if isinstance(value, dict):
        return {} if ATOMS.issuperset(map(type, value.values())) else value
    if isinstance(value, list | tuple) and not ATOMS.issuperset(map(type, value)):
        return dict(enumerate(value))
    return {}


def step(container: Any, key: Any) -> str | int:
    return str(key) if isinstance(container, dict) else int(key)


def save(value: Any) -> Saved:
    state = loaders.take(value) if loaders.is_loader(value) else (_state_dict(value),)
    return Saved(type(value).__name__, *state)


def _state_dict(value: Any) -> Any:
    if zero.is_zero(value):
        return zero.take(value)
    is_stock = getattr(value.state_dict, "__func__", None) is torch.nn.Module.state_dict
    if not is_stock or not shards.is_dtensor(next(value.parameters(), None)):
        return value.state_dict()
    # Detaching a DTensor takes 20 microseconds, and a commit only reads its local tensor.
    state, dtensor = value.state_dict(keep_vars=True), shards.dtensor_class()
    for key, item in state.items():
        if type(item) is not dtensor and isinstance(item, torch.Tensor):
            state[key] = item.detach()
    return state


def live_tensors(
    value: Any, path: Path = (), above: tuple[int, ...] = ()
) -> Iterator[tuple[Path, Any]]:
    """Plain tensors and those of modules. An optimizer's parameters stand for their state."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, torch.nn.Module):
        yield from live_tensors(value.state_dict(keep_vars=True), path)
    elif isinstance(value, torch.optim.Optimizer):
        parameters = (parameter for group in value.param_groups for parameter in group["params"])
        yield from (((*path, "state", str(n)), parameter) for n, parameter in enumerate(parameters))
    elif id(value) not in above:
        for key, child in children(value).items():
            yield from live_tensors(child, (*path, step(value, key)), (*above, id(value)))


def wrapped_tensors(value: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    """The tensors of other stateful objects, which only their `state_dict` shows."""
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer) or loaders.is_loader(value):
        return
    if is_stateful(value):
        yield from (tensor for _, tensor in live_tensors(value.state_dict()))
    elif id(value) not in above:
        for child in children(value).values():
            yield from wrapped_tensors(child, (*above, id(value)))
