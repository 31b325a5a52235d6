"""The second copy of a State on its GPU, which is given up whenever the script needs the room."""

from typing import Any

import torch

from ... import _native
from ..._util.warn import warn_once
from .layout import GROWTH, round_up

#: The buffer leaves this much for kernels that load late, and for NCCL.
_SPARE = 512 << 20
#: After so many commits without a buffer, there may be room again. Each lack doubles it.
_FIRST_PAUSE = 16


class Staging:
    """Its methods need the device's context to be current."""

    def __init__(self, device: Any, has_trained: bool) -> None:
        self._device = device
        self._buffer: _native.Staging | None = None
        self._size = 0
        # A job's first commit may come before any step has shown how much memory training needs.
        self._commits_to_skip, self._pause = int(not has_trained), _FIRST_PAUSE

    def begin(self, size: int) -> _native.Staging | None:
        """The buffer, if there is room for one. It is then kept until `end`."""
        size = round_up(max(size, 1), GROWTH)
        if self._buffer is not None and self._size < size:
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

    def end(self) -> None:
        if self._buffer is not None:
            self._buffer.end_filling()

    def release(self) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer is not None:
            buffer.release()

    def _allocate(self, size: int) -> None:
        # What torch has cached does not count as free: the next step needs it again.
        if torch.cuda.mem_get_info(self._device)[0] >= size + _SPARE:
            self._buffer, self._size = _native.Staging.allocate(size), size
