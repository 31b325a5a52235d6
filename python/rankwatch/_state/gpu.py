"""Copies GPU tensors into a slot while the next step runs.

The script's stream copies them to a staging buffer, which fixes their values. A side stream
takes them from there to the slot, and then the seal. The host waits for neither.
"""

import ctypes
import mmap
import os
import weakref
from typing import Any

import torch

from .._warn import warn_once
from .layout import GPU_START, SEAL_SIZE, Layout, round_up

#: Buffers grow in such steps, so that a growing list of tensors seldom needs new ones.
GROWTH = 2 << 20
#: The staging buffer leaves this much for kernels that load late, and for NCCL.
_SPARE = 512 << 20
_FUSED = {torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32}
_PORTABLE = 1


class _Pinned:
    """The start of a slot, which the GPU can write to."""

    def __init__(self, descriptor: int, size: int, stream: Any) -> None:
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        self.memory = torch.frombuffer(mmap.mmap(descriptor, size, flags), dtype=torch.uint8)
        self.seal = self.memory[:SEAL_SIZE].view(torch.int64)
        self.written = torch.cuda.Event()
        # Through the runtime, a refusal would also fail the script's next kernel launch.
        driver = ctypes.CDLL("libcuda.so.1")
        address = ctypes.c_void_p(self.memory.data_ptr())
        stream.query()  # Binds the device's context to this thread.
        if error := driver.cuMemHostRegister_v2(address, ctypes.c_size_t(size), _PORTABLE):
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
    def __init__(self, device: Any) -> None:
        self.device = device
        self._side = torch.cuda.Stream(device)
        self._staged = torch.cuda.Event()
        self._drained = torch.cuda.Event()
        self._seal = torch.empty(1, dtype=torch.int64, device=device)
        self._seal.record_stream(self._side)
        self._slots: dict[int, _Pinned] = {}
        self._layout: Layout | None = None
        self._staging: Any = None
        #: Views of the staging buffer, with the numbers of their tensors.
        self._fused: list[tuple[list[Any], list[int]]] = []
        self._single: list[tuple[Any, int]] = []

    def wait_for(self, descriptor: int) -> None:
        """Returns at once, unless the slot's last write is still under way."""
        if descriptor in self._slots:
            self._slots[descriptor].written.synchronize()

    def copy(self, tensors: list[Any], layout: Layout, descriptor: int) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._drained)
        # The first commit may come before any step has shown how much memory training needs.
        if layout is not self._layout and self._slots:
            self._arrange(layout)
        slot = self._pinned(descriptor, layout)
        if self._staging is None:
            for number in layout.on_gpu:
                view = layout.places[number].within(slot.memory)
                view.copy_(tensors[number], non_blocking=True)
        for views, numbers in self._fused:
            torch._foreach_copy_(views, [tensors[it] for it in numbers])
        for view, number in self._single:
            view.copy_(tensors[number])
        self._staged.record(stream)
        self._side.wait_event(self._staged)
        if self._staging is not None:
            with torch.cuda.stream(self._side):
                staged = self._staging[: layout.gpu_end - GPU_START]
                slot.memory[GPU_START : layout.gpu_end].copy_(staged, non_blocking=True)

    def seal(self, descriptor: int, seal: int) -> None:
        """It lands once the copy has."""
        slot = self._slots[descriptor]
        with torch.cuda.stream(self._side):
            self._seal.fill_(seal - (1 << 64) if seal >> 63 else seal)
            slot.seal.copy_(self._seal, non_blocking=True)
        slot.written.record(self._side)
        self._drained = slot.written

    def _pinned(self, descriptor: int, layout: Layout) -> _Pinned:
        if descriptor not in self._slots or len(self._slots[descriptor].memory) < layout.gpu_end:
            self._slots.pop(descriptor, None)
            size = round_up(layout.gpu_end, GROWTH)
            with torch.cuda.device(self.device):
                self._slots[descriptor] = _Pinned(descriptor, size, self._side)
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
            try:
                staging = torch.empty(size, dtype=torch.uint8, device=self.device)
            except torch.OutOfMemoryError:
                pass
            else:
                staging.record_stream(self._side)
                return staging
        warn_once(
            "the GPU has no room for a second copy of the State, so the step after each commit "
            "waits for the copy to the host. Commit less often, or free some GPU memory.",
            on_each_rank=True,
        )
        return None
