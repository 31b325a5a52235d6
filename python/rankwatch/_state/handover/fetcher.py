"""Gets an agent what its new workers need, from its own memory or from other hosts'."""

import collections
import contextlib
import json
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from ... import _native
from ..errors import one_line
from ..memory import allocation
from ..memory.contents import Contents
from .held import Held, Memory
from .planning import Holder, Plan

#: A holder may hear of the round later than this host has, and admits no one until then.
_TIMEOUT = 30.0
_LARGEST_INDEX = 256 << 20
_MOST_COMPILED = 2 << 30


class GoneError(Exception):
    """Its text says which rank's state cannot be had, and why."""

    @staticmethod
    def of(rank: int, why: object) -> "GoneError":
        return GoneError(f"the state of rank {rank} cannot be had from any host's memory ({why})")


class Fetcher:
    """For one round. Its methods may be called from any thread."""

    def __init__(
        self, server: _native.HandoverServer, held: Held, plan: Plan, members: Collection[str]
    ) -> None:
        self._server, self.held = server, held
        self._holders = {
            rank: _in_order(holders, rank, members) for rank, holders in plan.holders.items()
        }
        everyone = {holder[:2] for holders in plan.holders.values() for holder in holders}
        self._leavers = {(key, address) for key, address in everyone if key not in members}
        self._indexes: dict[int, Memory] = {}
        self._slot_locks = {rank: threading.Lock() for rank in plan.holders}
        self._index_locks = {rank: threading.Lock() for rank in plan.holders}
        self._idle: dict[str, list[_native.HandoverClient]] = collections.defaultdict(list)

    def ranks_to_index(self) -> list[int]:
        """One holder does that for each rank. It is a host that leaves only if no other has it."""
        own = self._server.public_key
        return [rank for rank, holders in self._holders.items() if holders[0].public_key == own]

    def slot(self, rank: int) -> Memory:
        """This host holds it from then on."""
        with self._slot_locks[rank]:
            if (slot := self.held.slots.get(rank)) is None:
                holders = self._holders[rank]
                size = max(holder.size for holder in holders)
                if (room := allocation.room()) is not None and room[0] < size:
                    raise GoneError.of(rank, f"{room[1]} leaves no room for it")
                slot = self._read(rank, holders, self.held.slot_name(rank), None, size)
                self.held.add(rank, slot)
            return slot

    def span(self, rank: int, offset: int, length: int) -> tuple[Memory, int]:
        """Memory that has these bytes of the rank's slot, and where they begin in it."""
        if (slot := self.held.slots.get(rank)) is not None:
            return slot, offset
        return self._read(rank, self._holders[rank], self.held.slot_name(rank), offset, length), 0

    def index(self, rank: int) -> Memory:
        """What a job of another size needs to know of a rank's slot, as JSON."""
        with self._index_locks[rank]:
            if rank not in self._indexes:
                name, first = self.held.index_name(rank), self._holders[rank][0]
                if first.public_key != self._server.public_key:
                    self._indexes[rank] = self._read(rank, [first], name, None, _LARGEST_INDEX)
                    return self._indexes[rank]
                try:
                    self._indexes[rank] = self.held.add_index(rank, _index(self.slot(rank)))
                except Exception as error:
                    self._server.remove(name)
                    raise GoneError.of(rank, one_line(error)) from error
            return self._indexes[rank]

    def compiled(self, rank: int, local_rank: int) -> Memory:
        """From a host that holds this rank. torch's keys name the GPU, so the local rank counts."""
        for holder in self._holders[rank]:
            with contextlib.suppress(OSError):
                name = self.held.compiled_name(local_rank)
                return self._read_from(holder, name, None, _MOST_COMPILED)
        raise GoneError("no host has compiled code")

    def dismiss_leavers(self) -> None:
        def dismiss(public_key: str, address: str) -> None:
            self._server.dial(address, public_key).dismiss()

        for leaver in self._leavers:
            in_background(dismiss, *leaver)

    def _read(
        self, rank: int, holders: list[Holder], name: str, offset: int | None, length: int
    ) -> Memory:
        left, why = list(holders), "it has been released"
        deadline, pause = time.monotonic() + _TIMEOUT, 0.005
        while left and not self.held.is_dropped:
            for holder in list(left):
                try:
                    return self._read_from(holder, name, offset, length)
                except OSError as error:
                    why = f"{holder.address}: {one_line(error)}"
                    if isinstance(error, ConnectionRefusedError):  # Its agent has ended.
                        left.remove(holder)
            if time.monotonic() > deadline:
                break
            time.sleep(pause := min(pause * 1.3, 0.25))
        raise GoneError.of(rank, why)

    def _read_from(self, holder: Holder, name: str, offset: int | None, length: int) -> Memory:
        idle = self._idle[holder.public_key]
        try:
            client = idle.pop()
        except IndexError:
            client = self._server.dial(holder.address, holder.public_key)
        while (descriptor := client.read(name, offset, length)) is None:
            pass
        idle.append(client)
        return Memory(descriptor)


def in_background(work: Callable[..., object], *arguments: Any) -> None:
    """A worker that needs what has failed here asks for it again, and is told why."""

    def run() -> None:
        with contextlib.suppress(GoneError, OSError):
            work(*arguments)

    threading.Thread(target=run, name="rankwatch-handover", daemon=True).start()


def _in_order(holders: list[Holder], rank: int, members: Collection[str]) -> list[Holder]:
    """Members first, and not the same one for every rank."""
    first = rank % len(holders)
    turned = holders[first:] + holders[:first]
    return sorted(turned, key=lambda holder: holder.public_key not in members)


def _index(slot: Memory) -> bytes:
    from ..disk import outline, parts

    contents = Contents(slot.descriptor)
    part, _ = parts.describe(outline.Outline(contents))
    pickles = [contents.size - len(contents.pickles), len(contents.pickles)]
    index = {"part": part, "places": contents.places, "pickles": pickles, "origin": contents.origin}
    return json.dumps(index).encode()
