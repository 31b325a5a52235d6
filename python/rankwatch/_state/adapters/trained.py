"""Finds the trained parameters and the optimizer state among a State's values.

A script may unfreeze, add or replace any of them between two commits.
"""

import collections
import contextlib
import logging
import types
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..serialize import shards
from . import flat, objects, zero

#: An object's attributes may lead to a dataset, or to the whole program.
_MOST_VISITS = 500
_MOST_ENTRIES = 64
#: Of a container that is given to the State itself, such as a log or a replay buffer.
_MOST_ENTRIES_GIVEN = 4096
_CLOSED = (
    type,
    types.FunctionType,
    types.ModuleType,
    logging.Logger,
    torch.utils.data.DataLoader,
    torch.utils.data.Dataset,
    torch.utils.data.Sampler,
)
_CONTAINERS = (dict, list, tuple)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
#: These begin at zero in any optimizer. Other state of an unknown one may begin at infinity.
_MOMENTS = frozenset({"exp_avg", "exp_avg_sq", "momentum_buffer"})


class Trained(NamedTuple):
    name: str
    #: Strided memory of this rank's.
    tensor: Any
    sharded: bool
    #: For optimizer state, its parameter's name.
    parameter: str | None
    #: It cannot have been made with a NaN or an infinity that its parameter lacks.
    begins_finite: bool


class Survey(NamedTuple):
    #: With their names, by their ids. Frozen ones are among them.
    parameters: dict[int, tuple[str, Any]]
    optimizers: list[tuple[str, Any]]
    ddps: list[Any]
    #: The ids of the parameters that have gradients, or an optimizer.
    trained: Container[int]

    def frozen(self) -> list[tuple[str, Any]]:
        return [named for key, named in self.parameters.items() if key not in self.trained]


class Marks:
    """What makes the tensors that a search has met trained or not, which is quick to read again."""

    def __init__(self, leaves: Iterable[Any], optimizers: Iterable[Any]) -> None:
        self._leaves = list(map(weakref.ref, leaves))
        self._optimizers = list(map(weakref.ref, optimizers))

    def read(self) -> tuple[list[bool | None], list[list[int]]]:
        with torch._C.DisableTorchFunctionSubclass():
            return (
                [getattr(leaf(), "requires_grad", None) for leaf in self._leaves],
                [list(map(id, _parameters(optimizer()))) for optimizer in self._optimizers],
            )


def find(values: dict[str, Any]) -> tuple[list[Trained], Marks]:
    """Each tensor once, with the parameters first."""
    search = _search_parameters(values)
    for name, optimizer in search.optimizers:
        search.add_state(name, optimizer)
    return search.found, Marks(search.offered.values(), (one for _, one in search.optimizers))


def survey(values: dict[str, Any]) -> Survey:
    search = _search_parameters(values)
    parts = (part for module in search.modules for part in module.modules())
    ddps = [part for part in parts if isinstance(part, torch.nn.parallel.DistributedDataParallel)]
    named = {
        key: (search.names.get(key) or search.frozen[key], one)
        for key, one in search.offered.items()
        if isinstance(one, torch.nn.Parameter)
    }
    return Survey(named, search.optimizers, ddps, search.names)


def state_of(name: str, optimizer: Any) -> Iterator[tuple[Any, str, Any, Any]]:
    """Each tensor of its state, after its parameter, the start of its name, and its key."""
    if not isinstance(state := getattr(optimizer, "state", None), dict):
        return
    numbers = {id(parameter): number for number, parameter in enumerate(_parameters(optimizer))}
    for owner, entries in state.items():
        label = owner if isinstance(owner, str) else numbers.get(id(owner))
        if label is not None:
            prefix = f"{name}.state.{label}."
            for key, tensor in _tensors(entries):
                yield owner, prefix, key, tensor


def _search_parameters(values: dict[str, Any]) -> "_Search":
    search = _Search()
    search.walk(values)
    for name, optimizer in search.optimizers:
        for number, parameter in enumerate(_parameters(optimizer)):
            if id(parameter) not in search.names:
                search.offered[id(parameter)] = parameter
                search.add(search.frozen.get(id(parameter), f"{name}.params.{number}"), parameter)
    return search


class _Search:
    def __init__(self) -> None:
        self.found: list[Trained] = []
        self.optimizers: list[tuple[str, Any]] = []
        self.modules: list[Any] = []
        #: The leaf tensors, trained or not, by id.
        self.offered: dict[int, Any] = {}
        #: Of the tensors that have been found, by id.
        self.names: dict[int, str] = {}
        #: Likewise, of those that are trained only if an optimizer has them.
        self.frozen: dict[int, str] = {}
        self._dtensor = shards.dtensor_class()
        #: The names of the shards of FSDP1 and ZeRO, whose optimizer state is sharded too.
        self._flat: set[str] = set()

    def walk(self, values: dict[str, Any]) -> None:
        """Breadth first, so that a tensor gets its shortest name."""
        queue = collections.deque((name, value, False) for name, value in values.items())
        seen, visits = set(), 0
        while queue:
            name, value, is_behind_attribute = queue.popleft()
            kind = type(value)
            if kind in objects.ATOMS or id(value) in seen or issubclass(kind, _CLOSED):
                continue
            seen.add(id(value))
            if issubclass(kind, torch.Tensor):
                self._offer(name, value)
                continue
            if issubclass(kind, torch.nn.Module):
                self.modules.append(value)
                for key, parameter in value.named_parameters(name):
                    self._offer(key, parameter)
                if kind.state_dict is torch.nn.Module.state_dict:
                    continue
            elif issubclass(kind, torch.optim.Optimizer):
                self.optimizers.append((name, value))
                if _is_stock(value) or zero.is_zero(value):
                    continue
            elif is_behind_attribute:
                visits += 1
                if visits > _MOST_VISITS or _is_bulk(value, _MOST_ENTRIES):
                    continue
            elif _is_bulk(value, _MOST_ENTRIES_GIVEN):
                continue
            if issubclass(kind, _CONTAINERS):
                inner = list(objects.children(value).items())
            else:
                inner, is_behind_attribute = _attributes(value), True
            queue.extend((f"{name}.{key}", child, is_behind_attribute) for key, child in inner)

    def _offer(self, name: str, tensor: Any) -> None:
        if not tensor.requires_grad:
            self.offered[id(tensor)] = tensor
            self.frozen.setdefault(id(tensor), name)
        elif tensor.is_leaf and id(tensor) not in self.names:
            self.offered[id(tensor)] = tensor
            self.add(name, tensor)

    def add(
        self,
        name: str,
        tensor: Any,
        sharded: bool = False,
        parameter: str | None = None,
        begins_finite: bool = False,
    ) -> None:
        self.names[id(tensor)] = name
        if type(tensor) is self._dtensor:
            tensor, sharded = tensor._local_tensor, True
        elif flat.is_shard(tensor) or parameter in self._flat:
            tensor, sharded = flat.local(tensor), True
            self._flat.add(name)
        if type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested:
            self.found.append(Trained(name, tensor, sharded, parameter, begins_finite))
        else:
            for suffix, part in _parts(tensor):
                self.found.append(Trained(name + suffix, part, sharded, parameter, begins_finite))

    def add_state(self, name: str, optimizer: Any) -> None:
        if sharded := zero.is_zero(optimizer):
            optimizer = getattr(optimizer, "optim", None)
        is_stock = _is_stock(optimizer)
        for owner, prefix, key, tensor in state_of(name, optimizer):
            if key != "step" and id(tensor) not in self.names:
                parameter, begins_finite = self.names.get(id(owner)), is_stock or key in _MOMENTS
                self.add(f"{prefix}{key}", tensor, sharded, parameter, begins_finite)


def _is_stock(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _parameters(optimizer: Any) -> list[Any]:
    groups = getattr(optimizer, "param_groups", None) or ()
    found = [parameter for group in groups for parameter in group["params"]]
    # Between its steps, ZeRO stage 3 takes its partitions out of the groups.
    state = getattr(optimizer, "state", None)
    return found or list(filter(flat.is_shard, state if isinstance(state, dict) else ()))


def _tensors(value: Any, depth: int = 4) -> list[tuple[Any, Any]]:
    """With their keys. LBFGS and Shampoo, for two, keep lists in their state."""
    if isinstance(value, torch.Tensor):
        return [("value", value)]
    found = []
    for key, child in objects.children(value).items():
        if isinstance(child, torch.Tensor):
            found.append((key, child))
        elif depth:
            found += [(f"{key}.{inner}", tensor) for inner, tensor in _tensors(child, depth - 1)]
    return found


def _is_bulk(value: Any, most_entries: int) -> bool:
    """Whether it is a long container of data, to judge by its first entry."""
    if not issubclass(type(value), _CONTAINERS) or len(value) <= most_entries:
        return False
    first = next(iter(value.values() if isinstance(value, dict) else value))
    if issubclass(type(first), torch.Tensor):
        return not first.requires_grad
    return not issubclass(type(first), torch.nn.Module | torch.optim.Optimizer)


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Read past `__getattr__` and properties, which could run any code."""
    kind = type(value)
    found = []
    with contextlib.suppress(AttributeError):
        found += object.__getattribute__(value, "__dict__").items()
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for key, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        found.append((key, member.__get__(value)))
    if issubclass(kind, torch.optim.Optimizer):
        return [(key, child) for key, child in found if key not in ("state", "param_groups")]
    return found


def _parts(tensor: Any) -> Iterable[tuple[str, Any]]:
    """The strided tensors that hold the numbers of any other, each with an end for its name."""
    if hasattr(tensor, "__tensor_flatten__"):
        for key in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, key), torch.Tensor):
                yield from ((f".{key}{suffix}", part) for suffix, part in _parts(inner))
    elif torch.nn.parameter.is_lazy(tensor) or tensor.is_mkldnn:
        return
    elif tensor.layout is torch.sparse_coo:
        yield "", tensor.detach()._values()
    elif tensor.layout is not torch.strided or tensor.is_nested:
        yield "", tensor.detach().values()
    elif type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        yield "", tensor.as_subclass(torch.Tensor)
