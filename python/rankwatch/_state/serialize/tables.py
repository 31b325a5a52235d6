"""Spares a commit the pickling of what it has pickled before.

Nearly all tensors lie in the tables of modules and optimizers, which keep their keys and their
tensors from step to step. Seeing that this is so takes a fifth of the time that pickling takes.
"""

import operator
from itertools import chain, repeat
from typing import Any

import torch

from ..._format import Saved
from . import shards
from .skeleton import Packer, Table

_DTYPE = operator.attrgetter("dtype")


class Tables:
    def __init__(self, placings: shards.Placings) -> None:
        self._placings = placings
        self._signature: Any = None
        #: What packing the tables last gave. It holds no tensors, only their places in the tables.
        self._packer = Packer(placings)
        self._pickles: list[Table] = []
        self._picks: list[int] = []

    def pack(self, values: dict[str, Any], described: dict[str, Any]) -> Packer:
        """Puts a `Table` in the place of each, and returns a packer that holds their tensors."""
        distinct = {id(value): (value, described[name]) for name, value in values.items()}
        found = [one for pair in distinct.values() if (one := _Found.of(*pair))]
        held = list(chain.from_iterable(entry.tensors for entry in found))
        local = list(map(getattr, held, repeat("_local_tensor"), held))
        try:
            signature = (
                [entry.keys for entry in found],
                list(map(getattr, held, repeat("_spec"), repeat(None))),
                list(map(torch.Tensor.data_ptr, local)),
                list(map(torch.Tensor.size, local)),
                list(map(_DTYPE, local)),
            )
        except RuntimeError:  # Such as a sparse tensor.
            return Packer(self._placings)
        if signature != self._signature and not self._learn(found, local, signature):
            return Packer(self._placings)
        for one, table in zip(found, self._pickles, strict=True):
            one.replace(table)
        return self._packer.fork(list(map(local.__getitem__, self._picks)))

    def _learn(self, found: list["_Found"], local: list[Any], signature: Any) -> bool:
        """False if the pickles would hold more than numbers of tensors."""
        self._signature = None
        if any(type(tensor) is not torch.Tensor or tensor.is_quantized for tensor in local):
            return False
        self._packer = Packer(self._placings)
        self._pickles = [self._packer.table(entry.table) for entry in found]
        places = {id(tensor): place for place, tensor in enumerate(local)}
        self._picks = [places.get(id(tensor), -1) for tensor in self._packer.tensors]
        self._packer.tensors.clear()
        if -1 not in self._picks:
            self._signature = signature
        return self._signature is not None


class _Found:
    """A dict of tensors in a module's state, or a dict of such dicts in an optimizer's."""

    def __init__(self, saved: Saved, table: dict[Any, Any], rows: list[dict[Any, Any]]) -> None:
        self._saved, self.table = saved, table
        self.keys = (list(table), list(map(list, rows)), getattr(table, "_metadata", None))
        self.tensors = list(chain.from_iterable(map(dict.values, rows)))

    @staticmethod
    def of(value: Any, saved: Any) -> "_Found | None":
        if not isinstance(saved, Saved) or not isinstance(saved.state, dict):
            return None
        if isinstance(value, torch.nn.Module):
            found = _Found(saved, saved.state, [saved.state])
        elif isinstance(value, torch.optim.Optimizer) and _is_nested(saved.state.get("state")):
            found = _Found(saved, saved.state["state"], list(saved.state["state"].values()))
        else:
            return None
        kinds = {torch.Tensor, shards.dtensor_class()}
        return found if kinds.issuperset(map(type, found.tensors)) else None

    def replace(self, table: Table) -> None:
        state = self._saved.state
        self._saved.state = table if state is self.table else {**state, "state": table}


def _is_nested(table: Any) -> bool:
    return type(table) is dict and {dict}.issuperset(map(type, table.values()))
