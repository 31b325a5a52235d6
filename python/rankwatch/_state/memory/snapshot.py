"""Writes commits into the keeper's memory."""

import mmap
import os
import threading
from typing import Any, NamedTuple

import torch

from ... import _native
from ..adapters.given import Given
from ..values.capture import Capturer
from . import allocation, finite, gpu, lag
from .layout import (
    DIGESTS_AT,
    GROWTH,
    HEADER,
    LISTED_SIZE,
    SEAL_SIZE,
    Block,
    Layout,
    Spans,
    gpu_of,
    round_up,
)
from .planning import Planner

_FENCE = threading.Lock()
#: A GPU slot has the rest of its commit on the host, in memory that is taken unasked.
_MOST_BESIDE_A_GPU_SLOT = 64 << 20


class Captured(NamedTuple):
    """The tensors are the script's own, so it must not run before they are written."""

    layout: Layout
    tensors: list[Any]
    pickles: bytes
    values: dict[str, Any]

    @property
    def list_at(self) -> int:
        """Where the slot lists the blocks."""
        return self.layout.own_end + len(self.layout.table) + len(self.pickles)

    @property
    def end(self) -> int:
        return self.list_at + LISTED_SIZE * len(self.layout.blocks)

    @property
    def fits_a_gpu_slot(self) -> bool:
        is_small = self.end - self.layout.gpu_end <= _MOST_BESIDE_A_GPU_SLOT
        return is_small and all(block.is_frozen for block in self.layout.blocks_on_host)


class Writer:
    def __init__(
        self,
        descriptors: list[int],
        origin: str,
        given: Given | None = None,
        *,
        pool: _native.Pool | None = None,
        resumed: dict[str, Any] | None = None,
        spares_gpu_memory: bool = False,
        has_trained: bool = False,
        copier: gpu.Copier | None = None,
    ) -> None:
        """`given` is what State was called with, and `resumed` the values that it begins from.

        `has_trained` says that an earlier worker has shown the job to fit into its GPU.
        `copier` is the one that has loaded the values from a GPU slot.
        """
        #: Whether the last captured commit's write goes on after `write` returns.
        self.is_overlapped = False
        #: The bytes in the last captured commit.
        self.size = 0
        self.planner = Planner()
        self._descriptors, self._origin, self._pool = descriptors, origin, pool
        self._use(Layout([], origin))
        self._capturer = Capturer(given)
        self._allocator = allocation.Allocator(descriptors, pool)
        self._slots: dict[int, _Slot] = {}
        self._copier, self.lag = copier, lag.Lag()
        self._spares_gpu_memory, self._has_trained = spares_gpu_memory, has_trained
        self._check = finite.Check(resumed or {})

    def _use(self, layout: Layout) -> None:
        self._layout = layout
        self._on_gpu = Spans(layout, layout.on_gpu)
        self._pooled_on_host = Spans(layout, layout.pooled_on_host)
        #: Of the frozen blocks in the last commit.
        self._digests: dict[Block, int] = {}

    def capture(self, values: dict[str, Any], notes: dict[str, Any]) -> Captured:
        """`notes` are plain data, which a resume finds in the commit's context."""
        packer, layout = self._capturer.capture(values, notes), self._layout
        forms = layout.forms if packer.forms == layout.forms else packer.forms
        self.planner.follow(values, packer.tensors, forms)
        regions, frozen = self.planner.regions if self._pool else [], self.planner.frozen
        if forms is not layout.forms or (regions, frozen) != (layout.regions, layout.frozen):
            can_scan = (device := gpu_of(forms)) is not None and self._copier_for(device).can_scan
            self._use(layout := Layout(forms, self._origin, regions, frozen, can_scan))
        pickles = packer.buffer.getvalue()
        self.is_overlapped = layout.gpu is not None
        self.size = layout.end + len(layout.table) + len(pickles)
        return Captured(layout, packer.tensors, pickles, values)

    def _copier_for(self, device: Any) -> gpu.Copier:
        if self._copier is None or self._copier.device != device:
            self._take_counts()
            self.release()
            settings = self._spares_gpu_memory, self._has_trained
            self._copier = gpu.Copier(device, self._descriptors, self._pool, *settings)
        return self._copier

    def _take_counts(self) -> None:
        if self._copier is not None and (counts := self._copier.take_counts()) is not None:
            self._check.accept(counts)

    def choose_slot(self, captured: Captured) -> int | None:
        """None if the commit is to be skipped. A fault may raise `InterruptedError`."""
        if _native.free_slot() is None:
            return None
        layout, self.lag.wish = captured.layout, "refuses"
        if layout.gpu is not None and captured.fits_a_gpu_slot and not self._spares_gpu_memory:
            self._take_counts()
            copier, prepare = self._copier_for(layout.gpu), lambda: self._reserve(captured, None)
            if (slot := self.lag.claim(copier, layout.staged_size, prepare)) is not None:
                return slot
        return _native.free_slot() if self.lag.end(self._copier) else None

    def write(self, captured: Captured, slot: int, seal: int) -> None:
        """Leaves the slot unsealed if trained tensors have turned non-finite.

        It then raises `NonFinite`. If they are on the GPU, the copy thread reports the fault.
        A fault that ends a wait for another rank of the host raises `InterruptedError`.
        """
        layout, descriptor = captured.layout, _native.gpu_slot_descriptor(slot)
        gpu_slot = None if descriptor is None else slot
        self._take_counts()
        if descriptor is None:
            descriptor = self._descriptors[slot]
            self._reserve(captured, slot)
        elif slot not in self._slots:
            os.ftruncate(descriptor, self._allocator.capacity)
        # Cached views made in this mode work under any mode that the script is in.
        with torch.inference_mode(), allocation.growing_the_pool():
            if slot not in self._slots:
                self._slots[slot] = _Slot(descriptor, self._allocator.capacity)
            host = self._slots[slot]
            host.seal(0)
            copier = None if layout.gpu is None else self._copier_for(layout.gpu)
            scanned = layout.gpu.index if copier is not None and copier.can_scan else None
            _held, stored = self._on_gpu.of(captured.tensors)
            checked = self._check.begin(captured.values, scanned, layout, stored)
            host.fill(captured)
            if layout.blocks_on_host:
                self._store_from_host(captured, descriptor)
            if copier is None:
                host.seal(seal)
                self._check.accept([])
                return
            own, blocks = (layout.gpu_start, layout.gpu_end), layout.blocks_on_gpu
            listing = captured.list_at, captured.end
            pooled = (self._pool, blocks, self._allocator.versions, listing)
            target = gpu.Target(descriptor, gpu_slot, own, DIGESTS_AT, seal, *pooled)
            self._note_digests(blocks, copier.send(target, layout.staged_size, stored, checked))
            self._check.drop_copies()

    def _store_from_host(self, captured: Captured, descriptor: int) -> None:
        assert self._pool is not None
        _held, spans = self._pooled_on_host.of(captured.tensors)
        blocks, listing = captured.layout.blocks_on_host, (descriptor, captured.list_at)
        self._note_digests(
            blocks, self._pool.store(listing, blocks, self._allocator.versions, spans)
        )

    def _note_digests(self, blocks: list[Block], digests: list[int]) -> None:
        now = {block: one for block, one in zip(blocks, digests, strict=False) if block.is_frozen}
        changed = [block for block in now if self._digests.get(block, now[block]) != now[block]]
        self._digests |= now
        self.planner.note_changes(set().union(*map(self._layout.frozen_in, changed)))

    def finish(self) -> None:
        """Waits until the last write is on the host, or has failed."""
        if self._copier is not None:
            self._copier.wait()
            _native.await_hosts()

    def release(self) -> None:
        """Frees the GPU memory that commits have taken."""
        if self._copier is not None:
            self.lag.end(self._copier)
            self._copier.release()

    def _reserve(self, captured: Captured, slot: int | None) -> None:
        blocks, size = captured.layout.blocks, captured.end
        if size > self._allocator.capacity:
            self._slots.clear()
        self._allocator.reserve(round_up(size, GROWTH), slot, self._unmap, blocks)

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
        start = layout.own_end + len(layout.table)
        if layout is not self._layout:
            self._layout = None
            whole = torch.frombuffer(self._memory, dtype=torch.uint8)
            self._views = [layout.places[number].within(whole) for number in layout.on_host]
            self._memory[layout.own_end : start] = layout.table
            self._layout = layout
        torch._foreach_copy_(self._views, [tensors[number] for number in layout.on_host])
        self._memory[start : start + len(pickles)] = pickles
        blocks = (layout.own_end if layout.blocks else 0, len(layout.blocks))
        HEADER.pack_into(
            self._memory, SEAL_SIZE, layout.end, len(layout.table), len(pickles), *blocks
        )
