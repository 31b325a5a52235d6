"""Tells whether trained tensors have gained a NaN or an infinity since the last commit.

They are counted, since a parameter may hold a mask of `-inf` from the start.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..adapters import trained
from .layout import is_dense

#: A tensor for the GPU to check: its name, whether it is sharded, its address, its bytes, the
#: exponent bits in eight of those, and how many of its numbers may be other than finite.
Span = tuple[str, bool, int, int, int, int]
#: The address, the bytes and the offset of each tensor that a commit has on a GPU.
Stored = Sequence[tuple[int, int, int]]

_EXPONENTS = {
    torch.float64: 0x7FF0_0000_0000_0000,
    torch.float32: 0x7F80_0000_7F80_0000,
    torch.bfloat16: 0x7F80_7F80_7F80_7F80,
    torch.float16: 0x7C00_7C00_7C00_7C00,
    torch.float8_e5m2: 0x7C7C_7C7C_7C7C_7C7C,
    # It has no infinity, and its NaN has all bits but the sign.
    torch.float8_e4m3fn: 0x7F7F_7F7F_7F7F_7F7F,
}
_FLOATS = {*_EXPONENTS, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu}
_NO_LIMIT = 1 << 63
#: How many numbers are looked at together, which bounds the memory that counting takes.
_CHUNK = 1 << 20


class NonFinite(Exception):
    def __init__(self, name: str, sharded: bool) -> None:
        super().__init__(name)
        self.name, self.sharded = name, sharded


class Check:
    def __init__(self, values: dict[str, Any]) -> None:
        """What is not finite in `values` now is meant to be so."""
        #: For each name, at the last good commit: its bytes, and how many numbers were not finite.
        self._known: dict[str, tuple[int, int]] = {}
        self._on_host: dict[str, tuple[int, int]] = {}
        self._spans: list[Span] = []
        self._copies: list[Any] = []
        self._marks = trained.Marks((), ())
        #: While this stays as it is, so do the spans.
        self._signature: Any = None
        with torch.inference_mode():
            self.begin(values, None)
        self.accept([])

    def begin(
        self, values: dict[str, Any], gpu: int | None, layout: Any = None, stored: Stored = ()
    ) -> list[Span]:
        """Raises `NonFinite`, but leaves the tensors on the device of index `gpu` to the caller.

        The commit's layout, and its tensors on that device, can spare a search.
        """
        if self._signature is not None and self._signature == (layout, stored, self._marks.read()):
            return self._spans
        self._signature = None
        found, self._marks = trained.find(values)
        self._sort(found, gpu)
        places = {span[2:4] for span in self._spans}
        if stored and not self._on_host and places <= {one[:2] for one in stored}:
            self._signature = layout, stored, self._marks.read()
        return self._spans

    def _sort(self, tensors: list[trained.Trained], gpu: int | None) -> None:
        self._on_host, self._spans, self._copies = {}, [], []
        for name, tensor, sharded, parameter, begins_finite in tensors:
            if (dtype := tensor.dtype) not in _FLOATS:
                if not dtype.is_complex:
                    continue
                tensor = torch.view_as_real(tensor.resolve_conj())
                dtype = tensor.dtype
            size = tensor.nbytes
            # Some sharders free a parameter's memory and keep its shape.
            if not size or tensor.is_meta or not tensor.untyped_storage().nbytes():
                continue
            limit = self._limit(name, size, parameter, begins_finite)
            if tensor.is_cuda and tensor.get_device() == gpu and dtype in _EXPONENTS:
                if not tensor.is_contiguous() and not is_dense(tensor):
                    self._copies.append(tensor := tensor.contiguous())
                span = (name, sharded, tensor.data_ptr(), size, _EXPONENTS[dtype], limit)
                self._spans.append(span)
            elif (found := count(tensor)) > limit:
                raise NonFinite(name, sharded)
            else:
                self._on_host[name] = (size, found)

    def drop_copies(self) -> None:
        """Once the spans' check has been queued on the current stream."""
        self._copies = []

    def accept(self, counts: list[int]) -> None:
        """The commit was good, and its spans had these counts."""
        self._known.update(self._on_host)
        for span, found in zip(self._spans, counts, strict=True):
            if self._known.get(span[0]) != (span[3], found):
                self._known[span[0]], self._signature = (span[3], found), None

    def _limit(self, name: str, size: int, parameter: str | None, begins_finite: bool) -> int:
        size_then, limit = self._known.get(name, (None, 0))
        if limit and size != size_then:
            return _NO_LIMIT
        # Weight decay and averaging carry a parameter's mask into its state.
        inherited = self._known.get(parameter) if parameter else None
        if size_then is None and not (begins_finite and inherited):
            return _NO_LIMIT
        return max(limit, inherited[1]) if inherited else limit


def count(tensor: Any) -> int:
    """The NaNs and infinities in a real tensor. It waits for the tensor's device."""
    is_narrow = tensor.itemsize == 1
    if tensor.dtype is torch.float16:  # Its sum would often overflow.
        if all(map(math.isfinite, torch.aminmax(tensor))):
            return 0
    elif not is_narrow and math.isfinite(tensor.sum()):
        return 0
    chunks = tensor.reshape(-1).split(_CHUNK)
    finite = sum((chunk.float() if is_narrow else chunk).isfinite().sum() for chunk in chunks)
    return int(tensor.numel() - finite)
