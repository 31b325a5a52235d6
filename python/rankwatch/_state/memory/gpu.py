"""Copies GPU tensors into a slot while the next step runs.

One kernel on the script's stream checks them, digests them, and copies them to a staging buffer,
which fixes their values. The copy thread, a thread in Rust, takes them from there to the slot, and
seals it if they were finite. The script waits for none of that.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ... import _native
from ..._util.warn import warn_once
from .finite import Span
from .layout import DIGESTS_AT, GROWTH, Layout, round_up
from .staging import Staging

_PORTABLE = 1


class Target(NamedTuple):
    descriptor: int
    mapped_at: int
    #: Of the GPU's tensors in the slot.
    start: int
    end: int
    digests_at: int
    seal: int


class _Pinned:
    """The start of a slot, which the GPU can write to."""

    def __init__(self, descriptor: int, size: int) -> None:
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        self.memory = torch.frombuffer(mmap.mmap(descriptor, size, flags), dtype=torch.uint8)
        # Through the runtime, a refusal would also fail the script's next kernel launch.
        driver = ctypes.CDLL("libcuda.so.1")
        address = ctypes.c_void_p(self.memory.data_ptr())
        error = driver.cuMemHostRegister_v2(address, ctypes.c_size_t(size), _PORTABLE)
        self.is_pinned = not error
        if error:
            warn_once(
                f"CUDA cannot pin the memory for snapshots (error {error}), so each commit waits "
                "for its copy. Check `ulimit -l`."
            )
        else:
            weakref.finalize(self, _unpin, driver, self.memory, os.getpid()).atexit = False


def _unpin(driver: Any, memory: Any, owner: int) -> None:
    if os.getpid() == owner:
        driver.cuMemHostUnregister(ctypes.c_void_p(memory.data_ptr()))


class _Plan:
    """What does not change from one commit to the next."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._places = [layout.places[number] for number in layout.on_gpu]
        self._sizes = [place.size for place in self._places]
        self._offsets = [place.offset for place in self._places]
        strides = (layout.forms[number][2] for number in layout.on_gpu)
        pairs = enumerate(zip(strides, self._places, strict=True))
        self._with_gaps = {index for index, (own, place) in pairs if list(own) != place.stride}

    def dense(self, tensors: list[Any]) -> list[Any]:
        """The GPU's tensors, or copies of those whose bytes are not what the slot is to hold."""
        found = [tensors[number] for number in self.layout.on_gpu]
        odd = self._with_gaps
        if any(map(torch.Tensor.is_conj, found)) or any(map(torch.Tensor.is_neg, found)):
            odd = odd | {at for at, one in enumerate(found) if one.is_conj() or one.is_neg()}
        for index in odd:
            place = self._places[index]
            found[index] = (
                found[index].new_empty_strided(place.shape, place.stride).copy_(found[index])
            )
        return found

    def stored(self, dense: list[Any]) -> list[tuple[int, int, int]]:
        return list(zip(map(torch.Tensor.data_ptr, dense), self._sizes, self._offsets, strict=True))


class Copier:
    def __init__(self, device: Any, spares_memory: bool) -> None:
        self.device = device
        with self._context():
            self._copy_thread = _native.CopyThread()
        self.wait, self.take_counts = self._copy_thread.wait, self._copy_thread.take_counts
        self.can_scan = self._copy_thread.can_scan()
        if not self.can_scan:
            warn_once(
                "the CUDA driver cannot compile rankwatch's check for NaNs, so each commit waits "
                "for the GPU. Check that libnvidia-ptxjitcompiler is installed."
            )
        self._slots: dict[int, _Pinned] = {}
        self._staging = Staging(device) if self.can_scan and not spares_memory else None
        self._plan: _Plan | None = None

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        """Binds the device's context to this thread, for calls that go past torch."""
        with torch.cuda.device(self.device):
            torch.cuda.current_stream().query()
            yield

    def send(
        self, tensors: list[Any], layout: Layout, descriptor: int, seal: int, checked: list[Span]
    ) -> None:
        """Queues the work on the current stream, once the last commit's has ended."""
        with self._context():
            if self._plan is None or self._plan.layout is not layout:
                self._plan = _Plan(layout)
            dense = self._plan.dense(tensors)
            slot, start, end = self._pinned(descriptor, layout), layout.gpu_start, layout.gpu_end
            target = Target(descriptor, slot.memory.data_ptr(), start, end, DIGESTS_AT, seal)
            staging = self._staging if slot.is_pinned else None
            stream = torch.cuda.current_stream().cuda_stream
            try:
                buffer = staging.begin(end - start) if staging else None
                self._copy_thread.send(stream, buffer, target, self._plan.stored(dense), checked)
            finally:
                if staging:
                    staging.end()

    def release(self) -> None:
        """Frees the staging buffer."""
        if self._staging is not None:
            with self._context():
                self._staging.release()

    def unpin(self, descriptor: int) -> None:
        with self._context():
            self._slots.pop(descriptor, None)

    def _pinned(self, descriptor: int, layout: Layout) -> _Pinned:
        if descriptor not in self._slots or len(self._slots[descriptor].memory) < layout.gpu_end:
            self._slots.pop(descriptor, None)
            self._slots[descriptor] = _Pinned(descriptor, round_up(layout.gpu_end, GROWTH))
        return self._slots[descriptor]
