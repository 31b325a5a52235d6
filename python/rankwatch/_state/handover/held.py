"""One commit's slots in an agent's memory."""

import os
import threading
import weakref

from ... import _native
from .planning import Commit


class Memory:
    """Owns a descriptor, and closes it when no thread needs it any more."""

    def __init__(self, descriptor: int, size: int | None = None) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.size = os.fstat(descriptor).st_size if size is None else size


class Held:
    """Whatever it holds, admitted hosts can read."""

    def __init__(self, commit: Commit, server: _native.HandoverServer) -> None:
        self.commit, self._server = commit, server
        self.slots: dict[int, Memory] = {}
        self._lock = threading.Lock()
        self.is_dropped = False

    def slot_name(self, rank: int) -> str:
        return f"{self.commit.key}/{rank}/slot"

    def index_name(self, rank: int) -> str:
        return f"{self.commit.key}/{rank}/index"

    def compiled_name(self, local_rank: int) -> str:
        return f"{self.commit.key}/compiled/{local_rank}"

    def add(self, rank: int, slot: Memory) -> None:
        with self._lock:
            if not self.is_dropped:
                self._server.put(self.slot_name(rank), slot.descriptor, slot.size)
                self.slots = self.slots | {rank: slot}

    def add_index(self, rank: int, index: bytes) -> Memory:
        with self._lock:
            added = Memory(self._server.put_bytes(self.index_name(rank), index))
            if self.is_dropped:
                self._server.remove(self.index_name(rank))
            return added

    def drop(self) -> None:
        with self._lock:
            self.is_dropped, self.slots = True, {}
            self._server.remove(f"{self.commit.key}/")
