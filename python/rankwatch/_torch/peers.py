"""Introduces this rank's keeper to its neighbours, through the job's own store."""

import os
from typing import Any

from .. import _native
from .._runtime.sidecar import JOINED
from .._util.warn import warn_once
from . import flight_recorder

#: This process's rank and world size among the keepers, once it has tried to join.
place: tuple[int, int] | None = None
_joined = False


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
    return _joined and place == (rank, world_size)


def _exchange_endpoints(store: Any, rank: int, world_size: int) -> bool:
    innermost = store
    while hasattr(innermost, "underlying_store"):
        innermost = innermost.underlying_store
    host = getattr(innermost, "host", None) or os.environ.get("MASTER_ADDR")
    endpoint, neighbours = _native.join(rank, world_size, host)
    if endpoint is None:
        return world_size == 1
    store.set(f"rankwatch/endpoint/{rank}", endpoint)
    keys = [f"rankwatch/endpoint/{neighbour}" for neighbour in neighbours]
    _native.pass_endpoints([store.get(key) for key in keys if store.check([key])])
    return True
