"""Remembers whether gradients were finite, without ever waiting for their device."""

import collections
import math
import threading
from typing import Any, NamedTuple

import torch

_FLOATS = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_HALVES = (torch.float16, torch.bfloat16)
#: How many reductions the host may be ahead of its GPU.
_ROOM = 4096
#: No norm has this value.
_UNWRITTEN = -1.0


def of(gradients: list[Any]) -> list[Any]:
    """Those that are on one device and of one type take one call."""
    groups = collections.defaultdict(list)
    for gradient in gradients:
        if type(gradient) is torch.Tensor and gradient.device.type in ("cpu", "cuda"):
            dense = gradient._values() if gradient.is_sparse else gradient
            if dense.layout is torch.strided and dense.numel():
                groups[dense.device, dense.dtype].append(dense)
    norms: list[Any] = []
    with torch.no_grad():
        for (_, dtype), group in groups.items():
            if dtype in _FLOATS:
                norms += torch._foreach_norm(group)
            elif dtype in _HALVES:
                norms += torch._foreach_norm(group, 2, dtype=torch.float32)
    return norms


class Seen(NamedTuple):
    """See `Gradients` in the keeper's protocol."""

    through: int
    first_bad: int | None
    has_recovered: bool


class _Stretch:
    """The reductions between two commits."""

    def __init__(self) -> None:
        #: The first bad one's number, and how many optimizer steps came before it.
        self.first_bad: tuple[int, int] | None = None
        #: How many came before the last good one.
        self.last_good = -1


class Log:
    """The training thread writes it, and a fault's report may read it from another."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._room: Any = None
        self._is_pinned = False
        self._written = self._through = 0
        #: Each with its place in `_room`, its reduction's number, its step and its stretch.
        self._unread: collections.deque[tuple[int, int, int, _Stretch]] = collections.deque()
        #: The last is under way. The others end in commits that are not known to be good.
        self._stretches = [_Stretch()]
        self._has_gaps = False

    def prepare(self, is_on_gpu: bool) -> None:
        """Pinning can wait for the GPU, so it is not left to a step."""
        if self._room is None:
            with torch.inference_mode(False):
                self._room = torch.empty(
                    _ROOM, dtype=torch.float64, device="cpu", pin_memory=is_on_gpu
                )
            self._is_pinned = is_on_gpu

    def add(self, norms: list[Any], reduction: int, step: int) -> None:
        """A GPU writes the result into host memory when it gets there."""
        with self._lock, torch.no_grad():
            self._read()
            for device in {norm.device for norm in norms}:
                if len(self._unread) == _ROOM or (device.type == "cuda" and not self._is_pinned):
                    self._has_gaps = True
                    return
                worst = torch.stack([norm for norm in norms if norm.device == device]).max()
                place, self._written = self._written % _ROOM, self._written + 1
                self._room[place].fill_(_UNWRITTEN).copy_(worst.double(), non_blocking=True)
                self._unread.append((place, reduction, step, self._stretches[-1]))

    def _read(self) -> None:
        while self._unread:
            place, reduction, step, stretch = first = self._unread[0]
            if (norm := self._room[place].item()) == _UNWRITTEN:
                return
            if math.isfinite(norm):
                stretch.last_good = step
            elif stretch.first_bad is None:
                stretch.first_bad = reduction, step
            self._through = reduction
            # A signal's handler may have read on meanwhile.
            if self._unread and self._unread[0] is first:
                self._unread.popleft()

    def note_commit(self) -> None:
        with self._lock:
            if len(self._stretches) < _ROOM:
                self._stretches.append(_Stretch())

    def note_good_commit(self) -> None:
        """The last one that was noted has counted."""
        with self._lock:
            del self._stretches[:-1]

    def seen(self) -> Seen | None:
        """Since the last good commit. None if that is not known."""
        with self._lock:
            self._read()
            if self._has_gaps or not self._written:
                return None
            first = next((one.first_bad for one in self._stretches if one.first_bad), None)
            if first is None:
                return Seen(self._through, None, False)
            has_recovered = any(one.last_good > first[1] for one in self._stretches)
            return Seen(self._through, first[0], has_recovered)
