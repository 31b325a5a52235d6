"""Lets the ranks agree on whether a save is whole, when each has checked only its share.

They meet in the default group's store, which is new for each attempt. A collective would need a
device, and would take a place in the order of the script's own.
"""

import contextlib
import itertools
import time
from typing import Any

import torch.distributed as dist

from ..errors import StateError

_NO_SAVE = "no save"
_rounds = itertools.count()


def are_possible() -> bool:
    is_grouped = dist.is_available() and dist.is_initialized()
    return is_grouped and dist.get_world_size() > 1 and dist.get_backend() not in ("mpi", "fake")


def abstain() -> None:
    """This rank has found no save. Any rank that has must not wait for it."""
    if are_possible():
        # In a fresh job nobody waits, so the rank that serves the store may have ended.
        with contextlib.suppress(dist.DistError):
            _cast(_NO_SAVE, "")


def agree(save: str, finding: str) -> str:
    """The damage that any rank has found in `save`, or "" if none has."""
    if not are_possible():
        return finding
    store = _cast(save, finding)
    _wait_for_all(store, "cast")
    if store.add("differing", 0):
        raise StateError(
            "the ranks would have resumed from different saves, or only some have found one. The "
            "--state-dir must be one folder that all hosts share."
        )
    finding = store.get("finding").decode() if store.check(["finding"]) else ""
    store.add("read", 1)
    if dist.get_rank() == 0:  # It may serve the store, and have nothing left to do.
        _wait_for_all(store, "read")
    return finding


def _cast(save: str, finding: str) -> Any:
    whole = dist.distributed_c10d._get_default_store()
    store = dist.PrefixStore(f"rankwatch/saves/{next(_rounds)}", whole)
    if store.compare_set("save", "", save).decode() != save:
        store.add("differing", 1)
    if finding:
        store.compare_set("finding", "", finding.encode(errors="replace").decode())
    store.add("cast", 1)
    return store


def _wait_for_all(store: Any, counter: str) -> None:
    """Polls, since the store's own wait has a timeout that a large save may outlast."""
    pause = 0.002
    while store.add(counter, 0) < dist.get_world_size():
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
