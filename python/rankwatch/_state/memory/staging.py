"""The second copy of a State on its GPU, which is given up whenever the script needs the room."""

from typing import Any

import torch

from ... import _native
from ..._util.warn import warn_once

#: The buffer leaves this much for kernels that load late, and for NCCL.
_SPARE = 512 << 20
_FIRST_PAUSE = 16


def has_room(device: Any, size: int) -> bool:
    """What torch has cached does not count as free: the next step needs it again."""
    return bool(torch.cuda.mem_get_info(device)[0] >= size + _SPARE)


class Pause:
    """The commits after a lack of room, until there may be some again. Each lack doubles them."""

    def __init__(self, commits: int = 0) -> None:
        self._commits, self._next = commits, _FIRST_PAUSE

    def begin(self) -> None:
        self._commits, self._next = self._next, 2 * self._next

    def skips(self) -> bool:
        """Is asked once for each commit."""
        self._commits, skips = max(self._commits - 1, 0), self._commits > 0
        return skips


class Staging:
    """Its methods need the device's context to be current."""

    def __init__(self, device: Any, has_trained: bool) -> None:
        self._device = device
        self._buffer: _native.Staging | None = None
        self._size = 0
        # A job's first commit may come before any step has shown how much memory training needs.
        self._pause = Pause(int(not has_trained))

    def begin(self, size: int) -> _native.Staging | None:
        """The buffer, if there is room for one. It is then kept until `end`."""
        if self._buffer is not None and self._size < size:
            self.release()
        if self._pause.skips():
            return None
        if self._buffer is None and has_room(self._device, size):
            self._buffer, self._size = _native.Staging.allocate(size), size
        if self._buffer is not None and self._buffer.begin_filling():
            return self._buffer
        self.release()
        self._pause.begin()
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
