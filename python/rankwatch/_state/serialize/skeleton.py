"""Pickles values with their tensors left out, so that those can be copied in bulk.

A commit is a row of pickles that share their objects: the values, and then the context in parts.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from ... import _format
from . import shards

#: A tensor's dtype, shape, strides and device.
Form = tuple[Any, Any, tuple[int, ...], Any]

#: The parts of the context that a checkpoint lists, each under its name after an underscore.
PARTS = ("objects", "parameters", "gradients", "generators")

_TENSOR = torch.Tensor
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}


class Source(Protocol):
    """Gives back what a pickle has left out."""

    def tensor(self, number: int) -> Any: ...

    def shard(self, local: Any, placing: shards.Placing) -> Any:
        """`local` is a tensor's number, or else a tensor of a class that pickles itself."""

    def given(self, name: tuple[Any, ...]) -> Any: ...


class Link:
    """Stands for one of the objects that State was given, which the script makes again."""

    def __init__(self, name: tuple[Any, ...]) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return _format.given, (self._name,)


class Table(NamedTuple):
    """Stands for a value that is pickled already."""

    pickled: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _format.table, (self.pickled,)


class Packer(pickle.Pickler):
    """Each `dump` adds a pickle to `buffer`, and its tensors to `tensors`, tied ones once."""

    def __init__(self, placings: shards.Placings) -> None:
        self.buffer = io.BytesIO()
        super().__init__(self.buffer, protocol=5)
        self.tensors: list[Any] = []
        self.forms: list[Form] = []
        #: The parameters, and other tensors that require gradients, among what was pickled.
        self.variables: list[Any] = []
        #: Is asked about each object that is no tensor, as `reducer_override` is.
        self.reduce: Callable[[Any], Any] | None = None
        self._numbers: dict[int, int] = {}
        self._placings = placings
        self._dtensor = shards.dtensor_class()

    def table(self, value: Any) -> Table:
        """Pickles a value apart from the rest, and adds its tensors."""
        inner = Packer(self._placings)
        inner.tensors, inner.forms, inner._numbers = self.tensors, self.forms, self._numbers
        inner.dump(value)
        return Table(inner.buffer.getvalue())

    def fork(self, tensors: list[Any]) -> "Packer":
        """A packer that begins with these tensors, which lie where this one's did."""
        other = Packer(self._placings)
        other.tensors, other.forms, other._numbers = tensors, [*self.forms], {**self._numbers}
        return other

    def holds(self, plain: Any) -> bool:
        return plain is None or plain.data_ptr() in self._numbers

    def reducer_override(self, value: Any) -> Any:
        """Runs for each tensor in each commit, while the GPU may be idle, so it makes few calls."""
        kind, local = type(value), value
        if kind is self._dtensor:
            local = value._local_tensor
            if type(local) not in _PLAIN:
                return _format.shard, (local, self._placings.of(value))
        elif kind not in _PLAIN:
            return NotImplemented if self.reduce is None else self.reduce(value)
        elif kind is not _TENSOR or value.requires_grad:
            self.variables.append(value)
            return _format.variable, (value.detach(), kind is not _TENSOR, value.requires_grad)

        # A tensor that is more than strided memory pickles itself.
        try:
            address = local.data_ptr()
            form = (local.dtype, local.size(), local.stride(), local.device)
        except RuntimeError:
            if local.layout is torch.strided and not local.is_nested:
                raise
            return NotImplemented
        if form[0] in _QUANTIZED or (not address and local.is_meta):
            return NotImplemented
        count = len(self.tensors)
        number = self._numbers.setdefault(address, count)
        if number == count or not self._is_tied(local, form, number):
            number = count
            self.tensors.append(local)
            self.forms.append(form)
        if local is value:
            return _format.tensor, (number,)
        return _format.shard, (number, self._placings.of(value))

    def _is_tied(self, value: Any, form: Form, number: int) -> bool:
        """`value` has the address of tensor `number`, as a conjugate or negated view also has."""
        other = self.tensors[number]
        is_alike = (value.is_conj(), value.is_neg()) == (other.is_conj(), other.is_neg())
        return is_alike and form == self.forms[number] and value.numel() > 0


class Unpacker(pickle.Unpickler):
    def __init__(self, pickles: bytes, source: Source, made: dict[int, Any] | None = None) -> None:
        self._file, self._size = io.BytesIO(pickles), len(pickles)
        super().__init__(self._file)
        tensors = {} if made is None else made
        kind = type(self)

        def once(number: int, make: Callable[[], Any]) -> Any:
            if number not in tensors:
                tensors[number] = make()
            return tensors[number]

        mentioned: set[int] = set()

        def make_tensor(number: int) -> Any:
            """A pickle mentions an object once, so a second mention is of another with its data."""
            found = once(number, lambda: source.tensor(number))
            is_twin = number in mentioned and isinstance(found, torch.Tensor)
            mentioned.add(number)
            return found.detach() if is_twin else found

        def make_shard(local: Any, placing: tuple[Any, ...]) -> Any:
            def make() -> Any:
                return source.shard(local, shards.Placing(*placing))

            return once(~local, make) if isinstance(local, int) else make()

        # None refers to `self`: a cycle would keep the tensors until the collector runs.
        self._own: dict[str, Any] = {
            "tensor": make_tensor,
            "shard": make_shard,
            "table": lambda pickled: kind(pickled, source, tensors).load(),
            "given": source.given,
        }

    def read(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values and the context."""
        values = self.load()
        context = {"made": [], "modules": {}, **{part: {} for part in PARTS}, **self.load()}
        while self._file.tell() < self._size:
            part = self.load()
            context["objects"].update(part.pop("objects", {}))
            context.update(part)
        return values, context

    def find_class(self, module: str, name: str) -> Any:
        if module in _format.MODULES:
            return self._own.get(name) or getattr(_format, name)
        return super().find_class(module, name)
