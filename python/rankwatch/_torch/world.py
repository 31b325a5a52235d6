"""The watched groups that belong to one default group."""

import hashlib
import sys
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch.distributed.constants import default_pg_timeout

from .. import _native
from .._runtime import events
from .._util import stacks
from .._util.warn import warn_once
from . import attach

NEVER = timedelta(days=3650)


@dataclass
class Watched:
    """One backend of a process group."""

    group: _native.Group
    backend: Any
    timeout: timedelta
    on_gpu: bool
    is_default: bool
    ranks: list[int]

    def apply_timeout(self) -> None:
        """Keeps torch's NCCL watchdog, which would abort the process, from ever timing out."""
        self.group.set_timeout(self.timeout)
        is_chosen = not self.is_default and self.timeout != default_pg_timeout
        self.group.leave_receives_to_torch(is_chosen and not self.on_gpu)
        if self.on_gpu:
            ours = _native.policy() != "observe" and not _native.is_blind()
            self.backend.options._timeout = NEVER if ours else self.timeout


class World:
    def __init__(self, label: str, rank: int, members: list[int] | None = None) -> None:
        #: The same on all ranks, and different for each default group of the job.
        self.label = label
        self.rank = rank
        #: The job's number for each rank, if a shrink has given them new ones.
        self._members = members
        self.generation = _native.generation()
        self.watched: dict[Any, list[Watched]] = {}
        self._made: Counter[bytes] = Counter()

    @property
    def is_cancelled(self) -> bool:
        return self.generation < _native.generation()

    def in_job(self, ranks: list[int]) -> list[int]:
        return [self._members[rank] for rank in ranks] if self._members else ranks

    def shrunk_to(self, ranks: list[int]) -> "World":
        smaller = World(f"{self.label} {ranks}", ranks.index(self.rank), self.in_job(ranks))
        smaller.generation = self.generation
        return smaller

    def new_group(
        self, key: str, name: str, ranks: list[int], timeout: timedelta, on_gpu: bool = False
    ) -> _native.Group:
        """Members that give the same key and ranks get the same group."""
        identity = hashlib.blake2b(f"{self.label} {key} {ranks}".encode()).digest()
        self._made[identity] += 1
        number = (int.from_bytes(identity[:8], "little") + self._made[identity]) % 2**64
        me, *ranks = self.in_job([self.rank, *ranks])
        return _native.Group(number, name, ranks, me, on_gpu, timeout, self.generation)

    def tell_new_group(self, number: int, ranks: list[int]) -> None:
        world = int.from_bytes(hashlib.blake2b(self.label.encode()).digest()[:8], "little")
        _native.tell_new_group(world, number, self.in_job(ranks), stacks.of_frame(sys._getframe()))

    def watch(
        self, process_group: Any, name: str, ranks: list[int], timeout: timedelta, key: str = ""
    ) -> None:
        key = key or process_group.group_name
        for backend in attach.backends_of(process_group):
            kind = type(backend).__name__
            if isinstance(backend, attach.watchable_classes()):
                on_gpu = isinstance(backend, attach.nccl_classes())
                group = self.new_group(f"{key} {kind}", name, ranks, timeout, on_gpu)
                if group.watch(backend):
                    watched = Watched(group, backend, timeout, on_gpu, not name, ranks)
                    self.watched.setdefault(process_group, []).append(watched)
                    watched.apply_timeout()
                    continue
            if kind != "FakeProcessGroup":  # It never communicates, so there is nothing to watch.
                warn_once(
                    f"rankwatch cannot watch {kind} here, so its groups run as on stock PyTorch"
                )

    def all(self) -> list[Watched]:
        return [watched for group in list(self.watched.values()) for watched in group]


#: `None` while there is no default group, or one that is not watched.
current: World | None = None
#: Cancelled backends stay alive, so that later calls on them are known for what they are. The
#: store stays too, since rank 0 may be serving it.
cancelled: list[object] = []


def apply_timeouts() -> None:
    if _native.is_blind():
        warn_once("the GPU cannot mark NCCL's progress here, so NCCL's timeouts stay torch's")
    for watched in current.all() if current else []:
        watched.apply_timeout()


def change_timeout(backend: Any, timeout: timedelta, is_extension: bool) -> None:
    for watched in current.all() if current else []:
        if watched.backend is backend and is_extension:
            watched.group.extend_timeout(timeout)
        elif watched.backend is backend:
            watched.timeout = timeout
            watched.apply_timeout()


def release_cancelled() -> None:
    """Joins the backends' threads while Python can still give them the GIL."""
    cancelled.clear()


def _release_at_exit() -> None:
    release_cancelled()
    _native.await_gloo()


events.timeouts_changed.append(apply_timeouts)
events.exiting.append(_release_at_exit)
