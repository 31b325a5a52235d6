"""Pickles values with their tensors left out, so that those can be copied in bulk.

Saves on disk hold these pickles, so the names `Saved`, `tensor`, `variable` and `shard` in this
module are part of the format.
"""

import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from . import shards

#: A tensor's dtype, shape, strides and device.
Form = tuple[Any, Any, tuple[int, ...], Any]

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}


@dataclass(eq=False)
class Saved:
    """Stands for an object that has `state_dict` and `load_state_dict`."""

    kind: str
    state: Any
    #: What the object's own `state_dict` leaves out.
    extra: Any = None


class Source(Protocol):
    """Gives back what a pickle has left out."""

    def tensor(self, number: int) -> Any: ...

    def shard(self, local: Any, placing: shards.Placing) -> Any:
        """`local` is a tensor's number, or else a tensor of a class that pickles itself."""


def tensor(number: int) -> Any:
    raise pickle.UnpicklingError("only rankwatch can read this pickle")


def shard(local: Any, placing: tuple[Any, ...]) -> Any:
    raise pickle.UnpicklingError("only rankwatch can read this pickle")


def variable(data: Any, is_parameter: bool, requires_grad: bool) -> Any:
    if is_parameter:
        return torch.nn.Parameter(data, requires_grad)
    return data.detach().requires_grad_(requires_grad)


class Packer(pickle.Pickler):
    """Each `dump` adds a pickle to `buffer`, and its tensors to `tensors`, tied ones once."""

    def __init__(self, placings: shards.Placings) -> None:
        self.buffer = io.BytesIO()
        super().__init__(self.buffer, protocol=5)
        self.tensors: list[Any] = []
        self.forms: list[Form] = []
        self._numbers: dict[int, int] = {}
        self._placings = placings
        self._dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            if value.requires_grad or kind is not torch.Tensor:
                return variable, (value.detach(), kind is not torch.Tensor, value.requires_grad)
            number = self._add(value)
            return NotImplemented if number is None else (tensor, (number,))
        if kind is self._dtensor:
            local = value._local_tensor
            number = self._add(local) if type(local) in _PLAIN else None
            return shard, (local if number is None else number, self._placings.of(value))
        return NotImplemented

    def _add(self, value: Any) -> int | None:
        """None for a tensor that is more than strided memory. This runs often in each commit."""
        try:
            address = value.data_ptr()
            form = (value.dtype, value.shape, value.stride(), value.device)
        except RuntimeError:
            if value.layout is torch.strided and not value.is_nested:
                raise
            return None
        if form[0] in _QUANTIZED or (not address and value.is_meta):
            return None
        count = len(self.tensors)
        number = self._numbers.setdefault(address, count)
        # A conjugate view shares its base's address and form.
        if number != count and address and self.forms[number] == form and not form[0].is_complex:
            return number
        self.tensors.append(value)
        self.forms.append(form)
        return count


class Unpacker(pickle.Unpickler):
    """Each `load` reads the next pickle."""

    def __init__(self, pickles: bytes, source: Source) -> None:
        super().__init__(io.BytesIO(pickles))
        tensors: dict[int, Any] = {}

        def once(number: int, make: Callable[[], Any]) -> Any:
            if number not in tensors:
                tensors[number] = make()
            return tensors[number]

        def make_shard(local: Any, placing: tuple[Any, ...]) -> Any:
            def make() -> Any:
                return source.shard(local, shards.Placing(*placing))

            return once(~local, make) if isinstance(local, int) else make()

        self._own: dict[str, Any] = {
            "tensor": lambda number: once(number, lambda: source.tensor(number)),
            "shard": make_shard,
        }

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self._own:
            return self._own[name]
        return super().find_class(module, name)
