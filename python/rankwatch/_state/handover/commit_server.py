"""Holds a host's share of a commit while the hosts regroup."""

import os
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ... import _native
from ..._util.warn import warn_once
from ..memory.contents import Contents
from . import planning
from .fetcher import Fetcher, in_background
from .held import Held, Memory
from .local import Listener, Ticket
from .planning import Commit, Plan

_PAUSE = 0.05


class CommitServer:
    """An agent has one for its life, and calls it from one thread at a time."""

    def __init__(self) -> None:
        self._server = _native.HandoverServer(os.environ.get("RANKWATCH_TOKEN", ""))
        self.public_key = self._server.public_key
        self._held: dict[Commit, Held] = {}
        self._fetcher: Fetcher | None = None
        self._listener: Listener | None = None
        self._last_plan = 0
        #: Whether this host leaves, and has a rank's state that no member has.
        self._is_needed = False

    def hold(self, commit: Commit, slots: Mapping[int, int]) -> None:
        """Takes a sealed slot for each of these ranks. The caller closes its own descriptors."""
        held = self._held.setdefault(commit, Held(commit, self._server))
        for rank, descriptor in slots.items():
            held.add(rank, Memory(os.dup(descriptor), Contents(descriptor).size))

    def hold_compiled(self, commit: Commit, local_rank: int, descriptor: int) -> None:
        """After `hold`. It is released with that commit."""
        name = self._held[commit].compiled_name(local_rank)
        self._server.put(name, descriptor, os.fstat(descriptor).st_size)

    def offer(self, store_host: str | None) -> dict[str, Any]:
        """For the rendezvous. It listens on the interface that faces `store_host`."""
        sizes = {
            commit: {rank: slot.size for rank, slot in held.slots.items()}
            for commit, held in self._held.items()
            if held.slots
        }
        try:
            address = self._server.listen(store_host, _ports()) if sizes else ""
        except OSError as error:
            warn_once(f"this host cannot hand its state over, since it cannot listen: {error}")
            address, sizes = "", {}
        return planning.offer(self.public_key, address, sizes, self._last_plan)

    def admit(
        self, plan: Plan, public_keys: Iterable[str], ranks: Iterable[int], world_size: int
    ) -> dict[str, str]:
        """Lets the round's members read, and begins to fetch for this host's new `ranks`.

        Returns the variables for its new keepers and workers.
        """
        members, commit = set(public_keys), plan.commit
        self._fetcher, self._is_needed = None, False
        self._last_plan = max(self._last_plan, plan.number)
        for other in self._held.keys() - {commit}:
            self._held.pop(other).drop()
        if commit is None:
            self._server.admit([])
            return Ticket(plan.number, None, "", []).variables()
        held = self._held.setdefault(commit, Held(commit, self._server))
        self._fetcher = fetcher = Fetcher(self._server, held, plan, members)
        self._is_needed = self.public_key not in members and any(
            members.isdisjoint(holder.public_key for holder in plan.holders[rank])
            for rank in held.slots.keys() & plan.holders.keys()
        )
        # Before any fetch can end, since a host that has had none is to fill its caches too.
        at_hand = sorted(held.slots)
        if world_size == commit.world_size:
            for rank in set(ranks) - held.slots.keys():
                in_background(fetcher.slot, rank)
        else:
            for rank in fetcher.ranks_to_index():
                self._server.promise(held.index_name(rank))
                in_background(fetcher.index, rank)
        self._server.admit(list(members))
        self._listener = self._listener or Listener(lambda: self._fetcher)
        return Ticket(plan.number, commit, self._listener.name, at_hand).variables()

    def release(self) -> None:
        """Frees the memory, and lets the hosts that leave go."""
        if self._fetcher is not None and not self._is_needed:
            self._fetcher.dismiss_leavers()
        self.admit(Plan(None, {}), (), (), 0)

    def linger(self, timeout: float) -> None:
        """A host that leaves waits here, for as long as the members need it."""
        deadline = time.monotonic() + timeout
        while self._is_needed and not self._server.is_dismissed() and time.monotonic() < deadline:
            time.sleep(_PAUSE)

    def save(self, folder: Path) -> bool:
        """Writes a save of the newest commit, together with the other hosts that call this.

        Returns True on the host that has published it, and raises `StateError` if none could.
        """
        from . import saving

        filled = [held for held in self._held.values() if held.slots]
        newest = max(filled, key=lambda held: held.commit.round, default=None)
        return newest is not None and saving.save(newest.commit, newest.slots, folder)


def _ports() -> tuple[int, int] | None:
    """The command line has checked the variable."""
    numbers = re.findall(r"[0-9]+", os.environ.get("RANKWATCH_PORTS", ""))
    return (int(numbers[0]), int(numbers[-1])) if numbers else None
