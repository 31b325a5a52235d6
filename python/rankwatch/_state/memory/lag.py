"""Where a step would wait for the copy to the host, commits count in GPU memory and that copy lags.

Each rank states its wish with each commit, and rank 0's keeper decides for all.
"""

import time
from collections.abc import Callable
from typing import Any, Literal

import torch

from ... import _native
from ..._util.warn import warn_once
from .contents import Contents
from .gpu import Copier
from .staging import Pause, has_room

#: A copy is slow if it takes this share of the time between two commits, and so many seconds.
_SLOW_SHARE, _SLOW_SECONDS = 0.75, 0.02
_SLOW_IN_A_ROW = 3


class Lag:
    def __init__(self) -> None:
        self.wish: Literal["agrees", "wants", "refuses"] = "refuses"
        self._pause = Pause()
        self._slow_copies, self._committed_at = 0, time.monotonic()
        self._has_had_slots = bool(_native.gpu_slot_sizes())

    def claim(self, copier: Copier, size: int, prepare: Callable[[], None]) -> int | None:
        """A GPU slot of this size for the next commit, if it is to have one.

        `prepare` is then called first. A fault raises `InterruptedError`.
        """
        before, self._committed_at = self._committed_at, time.monotonic()
        if self._has_had_slots and not _native.gpu_slot_sizes():
            self._has_had_slots = False
            self._refuse()
        if self._pause.skips():
            self.wish = "refuses"
        elif _native.host_lags():
            prepare()
            with copier.context():
                if (slot := self._claim(copier, size)) is not None:
                    self.wish, self._has_had_slots = "wants", True
                    return slot
            self._refuse()
        else:
            slow = max(_SLOW_SECONDS, _SLOW_SHARE * (self._committed_at - before))
            self._slow_copies = self._slow_copies + 1 if copier.copy_time() >= slow else 0
            self.wish = "wants" if self._slow_copies >= _SLOW_IN_A_ROW else "agrees"
            # The staging buffer will make way for one of the two.
            if self.wish == "wants" and not has_room(copier.device, size):
                self._refuse()
        return None

    def _refuse(self) -> None:
        self.wish, self._slow_copies = "refuses", 0
        self._pause.begin()
        warn_once(
            "each step waits for the last commit's copy to the host, and the GPU has no room for "
            "the two copies of the State that would spare it that. Commit less often.",
            on_each_rank=True,
        )

    def _claim(self, copier: Copier, size: int) -> int | None:
        if min(_native.gpu_slot_sizes(), default=0) < size:
            if not self.end(copier):
                raise InterruptedError
            copier.release()
            if not (_add(copier, size) and _add(copier, size)):
                return None
        while (slot := _native.claim_gpu_slot()) is None and _native.gpu_slot_sizes():
            if _native.fault_is_open():
                raise InterruptedError
            # One has the newest commit, and the other is on its way to the host.
            if not _add(copier, size):
                _native.await_offload()
        return slot

    def end(self, copier: Copier | None) -> bool:
        """Frees any GPU slots once the hosts have caught up. False if they do not."""
        if copier is not None and _native.gpu_slot_sizes():
            if not _native.await_hosts():
                return False
            with copier.context():
                _native.release_gpu_slots()
        self._has_had_slots = False
        return True


def _add(copier: Copier, size: int) -> bool:
    copier.serve_offloads()
    return has_room(copier.device, size) and _native.add_gpu_slot(size)


class GpuContents(Contents):
    """Of a GPU slot that an earlier worker has left."""

    def __init__(
        self, slot: int, descriptor: int, pool: int | None, make_copier: Callable[[Any], Copier]
    ) -> None:
        super().__init__(descriptor, pool)
        devices = (torch.device(place.device) for place in self.places)
        self.copier = make_copier(next(device for device in devices if device.type == "cuda"))
        self._slot = slot

    def _load(self, device: Any, spans: list[tuple[int, int, int]]) -> None:
        if device != self.copier.device:
            return super()._load(device, spans)
        try:
            with self.copier.context():
                _native.inherit_gpu_slots()
                self.copier.load(self._slot, *self._descriptors, spans)
        except RuntimeError as error:
            _native.tell_lost_gpu_slot()
            raise RuntimeError(f"the last commit in GPU memory cannot be used: {error}") from None
        self.copier.serve_offloads()
