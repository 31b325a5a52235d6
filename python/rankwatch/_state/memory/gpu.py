"""Copies GPU tensors into a slot while the next step runs.

The script's stream copies them to a staging buffer, which fixes their values. The copy thread, a
thread in Rust, takes them from there to the slot, and seals it if the GPU has found them finite.
The script waits for none of that.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ... import _native
from ..._util.warn import warn_once
from .finite import Span
from .layout import GPU_START, GROWTH, Layout, round_up
from .staging import Staging

_PORTABLE = 1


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


class Copier:
    """For each commit: `wait`, and then `send` inside `copying`."""

    def __init__(self, device: Any, spares_memory: bool) -> None:
        self.device = device
        with self._context():
            self._copy_thread = _native.CopyThread()
        self.wait, self.take_counts = self._copy_thread.wait, self._copy_thread.take_counts
        self.can_check = self._copy_thread.can_check()
        if not self.can_check:
            warn_once(
                "the CUDA driver cannot compile rankwatch's check for NaNs, so each commit waits "
                "for the GPU. Check that libnvidia-ptxjitcompiler is installed."
            )
        self._slots: dict[int, _Pinned] = {}
        self._staging = None if spares_memory else Staging(device)
        self._buffer: _native.Staging | None = None

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        """Binds the device's context to this thread, for calls that go past torch."""
        with torch.cuda.device(self.device):
            torch.cuda.current_stream().query()
            yield

    @contextlib.contextmanager
    def copying(self, tensors: list[Any], layout: Layout, descriptor: int) -> Iterator[None]:
        """Queues the copies on the current stream."""
        with self._context():
            slot = self._pinned(descriptor, layout)
            staging = self._staging if slot.is_pinned else None
            try:
                self._buffer = staging.begin(layout) if staging else None
                if staging and self._buffer:
                    staging.fill(tensors, layout)
                else:
                    for number in layout.on_gpu:
                        view = layout.places[number].within(slot.memory)
                        view.copy_(tensors[number], non_blocking=slot.is_pinned)
                yield
            finally:
                if staging:
                    staging.end()

    def send(self, layout: Layout, descriptor: int, seal: int, checked: list[Span]) -> None:
        target = self._slots[descriptor].memory.data_ptr() + GPU_START
        staged = (self._buffer, target, layout.gpu_end - GPU_START) if self._buffer else None
        stream = torch.cuda.current_stream().cuda_stream
        self._copy_thread.send(stream, staged, descriptor, seal, checked)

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
