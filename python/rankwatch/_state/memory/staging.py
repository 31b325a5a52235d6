"""The second copy of a State on its GPU, which is given up whenever the script needs the room."""

import types
from typing import Any

import torch

from ... import _native
from ..._util.warn import warn_once
from .layout import GPU_START, GROWTH, Layout, round_up

#: The buffer leaves this much for kernels that load late, and for NCCL.
_SPARE = 512 << 20
#: After so many commits without a buffer, there may be room again. Each lack doubles it.
_FIRST_PAUSE = 16
_FUSED = {torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32}


class Staging:
    """Its methods need the device's context to be current."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._buffer: _native.Staging | None = None
        self._bytes: Any = None
        self._layout: Layout | None = None
        #: Views of the buffer, with the numbers of their tensors.
        self._fused: list[tuple[list[Any], list[int]]] = []
        self._single: list[tuple[Any, int]] = []
        # The first commit may come before any step has shown how much memory training needs.
        self._commits_to_skip, self._pause = 1, _FIRST_PAUSE

    def begin(self, layout: Layout) -> _native.Staging | None:
        """The buffer, if there is room for one. It is then kept until `end`."""
        size = round_up(layout.gpu_end, GROWTH)
        if self._buffer is not None and len(self._bytes) < size:
            self.release()
        if self._commits_to_skip:
            self._commits_to_skip -= 1
            return None
        if self._buffer is None:
            self._allocate(size)
        if self._buffer is not None and self._buffer.begin_filling():
            return self._buffer
        self.release()
        self._commits_to_skip, self._pause = self._pause, 2 * self._pause
        warn_once(
            "the GPU has no room for a second copy of the State, so the step after each commit "
            "waits for the copy to the host. Commit less often, or free some GPU memory.",
            on_each_rank=True,
        )
        return None

    def fill(self, tensors: list[Any], layout: Layout) -> None:
        if layout is not self._layout:
            self._arrange(layout)
        for views, numbers in self._fused:
            torch._foreach_copy_(views, [tensors[number] for number in numbers])
        for view, number in self._single:
            view.copy_(tensors[number])

    def end(self) -> None:
        if self._buffer is not None:
            self._buffer.end_filling()

    def release(self) -> None:
        buffer, self._buffer, self._bytes = self._buffer, None, None
        self._layout, self._fused, self._single = None, [], []
        if buffer is not None:
            buffer.release()

    def _allocate(self, size: int) -> None:
        # What torch has cached does not count as free: the next step needs it again.
        if torch.cuda.mem_get_info(self._device)[0] < size + _SPARE:
            return
        if (buffer := _native.Staging.allocate(size)) is not None:
            array = {"shape": (size,), "typestr": "|u1", "data": (buffer.address, False)}
            holder = types.SimpleNamespace(__cuda_array_interface__=array | {"version": 2})
            self._bytes, self._buffer = torch.as_tensor(holder, device=self._device), buffer

    def _arrange(self, layout: Layout) -> None:
        self._layout, self._single = None, []
        # One odd tensor would put its whole list on the path of a launch for each.
        groups: dict[Any, tuple[list[Any], list[int]]] = {}
        for number in layout.on_gpu:
            view = layout.places[number].within(self._bytes, GPU_START)
            dtype, _, stride, _ = layout.forms[number]
            if dtype in _FUSED and stride == view.stride() and view.numel():
                views, numbers = groups.setdefault(dtype, ([], []))
                views.append(view)
                numbers.append(number)
            else:
                self._single.append((view, number))
        self._layout, self._fused = layout, list(groups.values())
