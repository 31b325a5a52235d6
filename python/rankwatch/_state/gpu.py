"""Copies GPU tensors into a slot while the next step runs.

The script's stream copies them to a staging buffer, which fixes their values. The conveyor, a
thread in Rust, takes them from there to the slot and seals it. The script waits for neither.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .. import _native
from .._warn import warn_once
from .layout import GPU_START, Layout, round_up

#: Buffers grow in such steps, so that a growing list of tensors seldom needs new ones.
GROWTH = 2 << 20
#: The staging buffer leaves this much for kernels that load late, and for NCCL.
_SPARE = 512 << 20
_FUSED = {torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32}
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
    """For each commit: `wait`, `stage`, and then `send`."""

    def __init__(self, device: Any) -> None:
        self.device = device
        with self._context():
            self._conveyor = _native.Conveyor()
        self.wait = self._conveyor.wait
        self._slots: dict[int, _Pinned] = {}
        self._layout: Layout | None = None
        self._staging: Any = None
        #: Views of the staging buffer, with the numbers of their tensors.
        self._fused: list[tuple[list[Any], list[int]]] = []
        self._single: list[tuple[Any, int]] = []

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        """Binds the device's context to this thread, for calls that go past torch."""
        with torch.cuda.device(self.device):
            torch.cuda.current_stream().query()
            yield

    def stage(self, tensors: list[Any], layout: Layout, descriptor: int) -> None:
        # The first commit may come before any step has shown how much memory training needs.
        if layout is not self._layout and self._slots:
            self._arrange(layout)
        slot = self._pinned(descriptor, layout)
        if not self._is_staged(slot):
            for number in layout.on_gpu:
                view = layout.places[number].within(slot.memory)
                view.copy_(tensors[number], non_blocking=slot.is_pinned)
            return
        for views, numbers in self._fused:
            torch._foreach_copy_(views, [tensors[it] for it in numbers])
        for view, number in self._single:
            view.copy_(tensors[number])

    def send(self, layout: Layout, descriptor: int, seal: int) -> None:
        slot, span = self._slots[descriptor], (0, 0, 0)
        if self._is_staged(slot):
            target = slot.memory.data_ptr() + GPU_START
            span = (self._staging.data_ptr(), target, layout.gpu_end - GPU_START)
        with self._context():
            self._conveyor.send(torch.cuda.current_stream().cuda_stream, span, descriptor, seal)

    def _is_staged(self, slot: _Pinned) -> bool:
        return self._staging is not None and slot.is_pinned

    def _pinned(self, descriptor: int, layout: Layout) -> _Pinned:
        if descriptor not in self._slots or len(self._slots[descriptor].memory) < layout.gpu_end:
            self._slots.pop(descriptor, None)
            with self._context():
                self._slots[descriptor] = _Pinned(descriptor, round_up(layout.gpu_end, GROWTH))
        return self._slots[descriptor]

    def _arrange(self, layout: Layout) -> None:
        self._layout, self._fused, self._single = None, [], []
        size = round_up(layout.gpu_end, GROWTH)
        if self._staging is None or len(self._staging) < size:
            self._staging = None
            self._staging = self._allocate(size)
        if self._staging is not None:
            # One odd tensor would put its whole list on the path of a launch for each.
            groups: dict[Any, tuple[list[Any], list[int]]] = {}
            for number in layout.on_gpu:
                view = layout.places[number].within(self._staging, GPU_START)
                dtype, _, stride, _ = layout.forms[number]
                if dtype in _FUSED and stride == view.stride() and view.numel():
                    views, numbers = groups.setdefault(dtype, ([], []))
                    views.append(view)
                    numbers.append(number)
                else:
                    self._single.append((view, number))
            self._fused = list(groups.values())
        self._layout = layout

    def _allocate(self, size: int) -> Any:
        # What torch has cached does not count as free: the next step needs it again.
        if torch.cuda.mem_get_info(self.device)[0] >= size + _SPARE:
            with contextlib.suppress(torch.OutOfMemoryError):
                return torch.empty(size, dtype=torch.uint8, device=self.device)
        warn_once(
            "the GPU has no room for a second copy of the State, so the step after each commit "
            "waits for the copy to the host. Commit less often, or free some GPU memory.",
            on_each_rank=True,
        )
        return None
