"""Introduces this rank's keeper to its neighbours, through the job's own store."""

import contextlib
import os
import threading
from typing import Any

from .. import _native
from .._runtime import events
from .._runtime.sidecar import JOINED
from .._util.warn import warn_once
from . import flight_recorder

#: This process's rank and world size among the keepers, once it has tried to join.
place: tuple[int, int] | None = None
_joined = False
#: How many seconds the script's exit waits for a store that is being read.
_LAST_READ = 2.0
#: How many seconds a new default group waits for links. Those that can form take milliseconds.
_LINKING = 1.0


def _key(rank: int) -> str:
    return f"rankwatch/endpoint/{rank}"


def _innermost(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


class _Reader:
    """Reads the endpoints of neighbours that join later. The keeper admits no other keys."""

    def __init__(self) -> None:
        self.store: Any = None
        self.neighbours: list[int] = []
        self.missing: set[int] = set()
        self._clone: Any = None
        self._is_reading = threading.Lock()

    def read(self, store: Any, ranks: list[int]) -> None:
        found = [rank for rank in ranks if store.check([_key(rank)])]
        _native.pass_endpoints([store.get(_key(rank)) for rank in found])
        self.missing.difference_update(found)

    def read_all(self) -> None:
        """Any that was read before may have been an earlier attempt's."""
        keys = [_key(rank) for rank in self.neighbours]
        if self.store is not None and not _native.await_links(0) and self.store.check(keys):
            _native.pass_endpoints(self.store.multi_get(keys))
            self.missing, self._clone = set(), None
            _native.await_links(_LINKING)

    def forget_store(self) -> None:
        self.store = self._clone = None

    def read_in_background(self) -> None:
        # If there is no thread for it, the neighbour calls again.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=self._read_wanted, name="rankwatch-store", daemon=True).start()

    def _read_wanted(self) -> None:
        with self._is_reading, contextlib.suppress(RuntimeError, OSError):
            store, ranks = self.store, _native.take_wanted_endpoints()
            if store is None or not ranks:
                return
            # The script may be waiting on its own connection, which serves one thread at a time.
            if hasattr(_innermost(store), "host"):
                store = self._clone = self._clone or store.clone()
            try:
                self.read(store, ranks)
            except BaseException:
                self._clone = None
                raise
            if not self.missing:
                self._clone = None

    def finish(self) -> None:
        """A thread that comes back from torch while Python shuts down aborts the process."""
        self.forget_store()
        if self._is_reading.acquire(timeout=_LAST_READ):
            self._is_reading.release()


_reader = _Reader()
events.endpoints_wanted.append(_reader.read_in_background)
events.exiting.append(_reader.finish)
#: For when the default group is gone. A store that is kept alive would keep its port and its keys.
forget_store = _reader.forget_store


def join(store: Any, rank: int, world_size: int) -> bool:
    """Says whether a default group of this shape can be watched."""
    global place, _joined
    # Some libraries make a group of one for a moment, before the real one.
    if world_size == 1 and os.environ.get("WORLD_SIZE", "1") != "1":
        return False
    if place is None:
        place = (rank, world_size)
        os.environ[JOINED] = "1"
        try:
            _joined = _exchange_endpoints(store, rank, world_size)
            flight_recorder.dump_on_fault_if_asked(rank)
        except (RuntimeError, OSError) as error:
            warn_once(
                f"rank {rank} cannot use the store, so it runs as on stock PyTorch: {error}",
                on_each_rank=True,
            )
    elif place != (rank, world_size):
        warn_once("this default group has other ranks than the first, so it is not watched")
    elif _reader.missing:
        _reader.store = store
    return _joined and place == (rank, world_size)


def read_again() -> None:
    """For when the default group has formed, so that a worker which dies next leaves links."""
    with contextlib.suppress(RuntimeError, OSError):
        _reader.read_all()


def _exchange_endpoints(store: Any, rank: int, world_size: int) -> bool:
    host = getattr(_innermost(store), "host", None) or os.environ.get("MASTER_ADDR")
    endpoint, neighbours = _native.join(rank, world_size, host)
    if endpoint is None:
        return world_size == 1
    if neighbours:
        _reader.store, _reader.neighbours, _reader.missing = store, neighbours, set(neighbours)
    store.set(_key(rank), endpoint)
    _reader.read(store, neighbours)
    return True
