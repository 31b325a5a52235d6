"""Grows the slots and the pool without calling down the OOM killer."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ... import _native

# `doctor` imports this file, and must run where torch cannot be imported.
if TYPE_CHECKING:
    from .layout import Block

_PROC = Path("/proc")
#: Every job needs at least two slots. A keeper passes two more, for copies on other hosts.
_FEWEST, _FOR_COPIES = 2, 2
#: How many seconds other ranks and the keepers get to give back the memory of copies.
_GIVING_BACK = 10.0


class Allocator:
    """Gives the slots their memory. That for copies is taken last, and given back first."""

    def __init__(self, descriptors: list[int], pool: _native.Pool | None = None) -> None:
        #: The size of any slot that is written.
        self.capacity = 0
        self._descriptors, self._pool = descriptors, pool
        #: Those that the pool has room for.
        self._blocks: Sequence[Block] = ()
        count = max(len(descriptors) - _FOR_COPIES, _FEWEST)
        self._usual, self._extra = descriptors[:count], descriptors[count:]
        self._wants_copies, self._is_ready = True, False
        #: Whether there is nothing more to settle with the keeper, after copies were given up.
        self._is_settled = False

    @property
    def versions(self) -> int:
        """How many commits can be needed at once."""
        may_copy = self._wants_copies and _native.are_copies_wanted()
        return len(self._descriptors if may_copy else self._usual)

    def reserve(
        self,
        size: int,
        slot: int | None,
        unmap: Callable[[int], None],
        blocks: Sequence[Block] = (),
    ) -> None:
        """All slots grow at once, so that too little memory shows at the first commit.

        `slot` is any that is to be written. `unmap` is called with any that is about to be emptied.
        """
        before = self.capacity, self._blocks
        is_news = size > self.capacity or (blocks and blocks is not self._blocks)
        taken = self._grow_usual(max(size, self.capacity), blocks) if is_news else 0
        if self._wants_copies and not self._is_ready and _native.are_copies_wanted():
            self._grow_extra(taken)
        written = [] if slot is None else [self._descriptors[slot]]
        if self._wants_copies and _missing(written, self.capacity):
            try:
                _grow(written, self.capacity)
            except MemoryError:
                self._wants_copies = False
        if not self._wants_copies:
            if self._pool and not self._is_settled:
                self._pool.trim(before[1], len(self._usual))
            self._give_back(slot, unmap)
            try:
                _with_retries(lambda: _grow(written, self.capacity))
                if is_news:
                    _with_retries(lambda: self._grow_pool(blocks))
            except MemoryError:
                self.capacity, self._blocks = before
                raise

    def _grow_pool(self, blocks: Sequence[Block]) -> int:
        with growing_the_pool():
            return (
                self._pool.reserve(blocks, len(self._usual), None) if self._pool and blocks else 0
            )

    def _grow_usual(self, capacity: int, blocks: Sequence[Block]) -> int:
        """Returns how many bytes it took."""
        taken = _missing(self._usual, capacity)
        try:
            _grow(self._usual, capacity)
            taken += self._grow_pool(blocks)
        except MemoryError:
            if self._wants_copies and not any(map(_size, self._extra)):
                raise
            self._wants_copies = False
        self.capacity, self._blocks, self._is_ready = capacity, blocks, False
        return taken

    def _grow_extra(self, taken: int) -> None:
        """Ranks beside this one may be about to take `taken` too. By the next commit they have."""
        try:
            _native.grow_slots(_PROC, self._extra, self.capacity, taken)
            if self._pool and self._blocks:
                self._pool.reserve(self._blocks, len(self._descriptors), taken)
        except MemoryError:
            if taken:
                _native.tell_slots_ready(len(self._usual))
            else:
                self._wants_copies = False
        else:
            self._is_ready = True
            _native.tell_slots_ready(len(self._descriptors))

    def _give_back(self, slot: int | None, unmap: Callable[[int], None]) -> None:
        """An extra slot with the last good commit, or one being saved, is emptied later.

        Until then it stands in for a usual one, so those that are too small are emptied too.
        """
        if self._is_settled or not _native.await_hosts():
            return
        if (in_use := _native.give_up_copies()) is not None:
            for number, descriptor in enumerate(self._descriptors):
                is_useless = descriptor in self._extra or _size(descriptor) < self.capacity
                if is_useless and number != slot and number not in in_use:
                    unmap(number)
                    os.ftruncate(descriptor, 0)
        # A late answer could be taken for that of the next question.
        self._is_settled = in_use is None or not any(map(_size, self._extra))


def _size(descriptor: int) -> int:
    return os.fstat(descriptor).st_size


def _missing(descriptors: list[int], size: int) -> int:
    return sum(max(size - _size(descriptor), 0) for descriptor in descriptors)


def _grow(descriptors: list[int], size: int) -> None:
    """Gives each slot at least `size` bytes of real memory, or leaves them all as they were."""
    try:
        _native.grow_slots(_PROC, descriptors, size, None)
    except MemoryError as error:
        snapshots = f"{len(descriptors)} snapshots" if len(descriptors) > 1 else "a snapshot"
        raise MemoryError(
            f"State.commit() needs {_words(_missing(descriptors, size))} more host memory on this "
            f"rank, to keep {snapshots} of {_words(size)}, but {error}. Give the job more "
            "memory, run fewer ranks on each host, or put less in State."
        ) from None


@contextlib.contextmanager
def growing_the_pool() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise MemoryError(
            "State.commit() needs more host memory for what is frozen, or what this host's ranks "
            f"have in common, but {error}. Give the job more memory, or put less in State."
        ) from None


def _with_retries(grow: Callable[[], object]) -> None:
    deadline = time.monotonic() + _GIVING_BACK
    while time.monotonic() < deadline and not _native.fault_is_open():
        with contextlib.suppress(MemoryError):
            grow()
            return
        time.sleep(0.05)
    grow()


def room() -> tuple[int, str] | None:
    """The bytes that the tightest limit allows, with its name."""
    return _native.memory_room(_PROC)


def cgroups() -> list[tuple[Path, int]]:
    """This process's memory cgroups and those above them, each with its version."""
    return _native.memory_cgroups(_PROC / "self")


def _words(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
