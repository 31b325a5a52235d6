"""Writes commits into the keeper's memory."""

import mmap
import threading
from typing import Any, NamedTuple

import torch

from ..adapters.given import Given
from ..values.capture import Capturer
from . import allocation, finite, gpu
from .layout import GROWTH, HEADER, SEAL_SIZE, Layout, round_up

_FENCE = threading.Lock()


class Captured(NamedTuple):
    """The tensors are the script's own, so it must not run before they are written."""

    layout: Layout
    tensors: list[Any]
    pickles: bytes
    values: dict[str, Any]


class Writer:
    def __init__(
        self,
        descriptors: list[int],
        origin: str,
        given: Given | None = None,
        *,
        resumed: dict[str, Any] | None = None,
        spares_gpu_memory: bool = False,
    ) -> None:
        """`given` is what State was called with, and `resumed` the values that it begins from."""
        #: Whether the last captured commit's write goes on after `write` returns.
        self.is_overlapped = False
        #: The bytes in the last captured commit.
        self.size = 0
        self._descriptors, self._origin = descriptors, origin
        self._layout = Layout([], origin)
        self._capturer = Capturer(given)
        self._allocator = allocation.Allocator(descriptors)
        self._slots: dict[int, _Slot] = {}
        self._copier: gpu.Copier | None = None
        self._spares_gpu_memory = spares_gpu_memory
        self._check = finite.Check(resumed or {})

    def capture(self, values: dict[str, Any], notes: dict[str, Any]) -> Captured:
        """`notes` are plain data, which a resume finds in the commit's context."""
        packer = self._capturer.capture(values, notes)
        if packer.forms != self._layout.forms:
            self._layout = Layout(packer.forms, self._origin)
        layout, pickles = self._layout, packer.buffer.getvalue()
        self.is_overlapped = layout.gpu is not None
        self.size = layout.end + len(layout.table) + len(pickles)
        return Captured(layout, packer.tensors, pickles, values)

    def write(self, captured: Captured, slot: int, seal: int) -> None:
        """Leaves the slot unsealed if trained tensors have turned non-finite.

        It then raises `NonFinite`. If they are on the GPU, the copy thread reports the fault.
        """
        layout, tensors, pickles, values = captured
        descriptor = self._descriptors[slot]
        self._reserve(layout.end + len(layout.table) + len(pickles), slot)
        if self._copier is not None and (counts := self._copier.take_counts()) is not None:
            self._check.accept(counts)
        # Cached views made in this mode work under any mode that the script is in.
        with torch.inference_mode():
            if slot not in self._slots:
                self._slots[slot] = _Slot(descriptor, self._allocator.capacity)
            host = self._slots[slot]
            host.seal(0)
            if layout.gpu is None:
                self._check.begin(values, None)
                host.fill(captured)
                host.seal(seal)
                self._check.accept([])
                return
            if self._copier is None or self._copier.device != layout.gpu:
                self.release()
                self._copier = gpu.Copier(layout.gpu, self._spares_gpu_memory)
            copier = self._copier
            if not copier.can_scan:
                layout.digests.clear()
            host.fill(captured)
            spans = self._check.begin(values, layout.gpu.index if copier.can_scan else None)
            copier.send(tensors, layout, descriptor, seal, spans)
            self._check.drop_copies()

    def finish(self) -> None:
        """Waits until the last write is whole, or has failed with the CUDA context."""
        if self._copier is not None:
            self._copier.wait()

    def release(self) -> None:
        """Frees the GPU memory that commits have taken."""
        if self._copier is not None:
            self._copier.release()

    def _reserve(self, size: int, slot: int) -> None:
        if size > self._allocator.capacity:
            self._slots.clear()
        self._allocator.reserve(round_up(size, GROWTH), slot, self._unmap)

    def _unmap(self, slot: int) -> None:
        self._slots.pop(slot, None)
        if self._copier is not None:
            self._copier.unpin(self._descriptors[slot])


class _Slot:
    """The host's side of a slot."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._memory = mmap.mmap(descriptor, size)
        self._seal = memoryview(self._memory)[:SEAL_SIZE].cast("Q")
        self._layout: Layout | None = None
        self._views: list[Any] = []

    def seal(self, seal: int) -> None:
        # On Arm a plain store could be seen ahead of the data. Taking a lock after releasing
        # it orders the two.
        with _FENCE:
            pass
        with _FENCE:
            self._seal[0] = seal

    def fill(self, captured: Captured) -> None:
        layout, tensors, pickles, _ = captured
        start = layout.end + len(layout.table)
        if layout is not self._layout:
            self._layout = None
            whole = torch.frombuffer(self._memory, dtype=torch.uint8)
            self._views = [layout.places[number].within(whole) for number in layout.on_host]
            self._memory[layout.end : start] = layout.table
            self._layout = layout
        torch._foreach_copy_(self._views, [tensors[number] for number in layout.on_host])
        self._memory[start : start + len(pickles)] = pickles
        HEADER.pack_into(self._memory, SEAL_SIZE, layout.end, len(layout.table), len(pickles))
