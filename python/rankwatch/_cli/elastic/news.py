"""What a host prints when the job has a new grouping."""

import functools
import os

from ..._util.warn import say
from .grouping import Grouping, address_of


def announce(grouping: Grouping, name: str, restarts: int, start: str) -> None:
    """`start` says what the job goes on from."""
    gone = [seat for seat in grouping.former if seat not in grouping.seats]
    changes = [_hosts(gone, "has left", "have left"), _hosts(grouping.newcomers, "joins", "join")]
    if grouping.world_size != grouping.former_size:
        changes.append(f"the world size goes from {grouping.former_size} to {grouping.world_size}")
    if grouping.swapped:
        suspect, other = map(address_of, grouping.swapped)
        changes.append(f"{suspect} swaps places with {other}, to see if the fault stays with it")
    used = f"restart {grouping.progress.restarts_used} of {restarts}"
    has_grown = grouping.world_size > grouping.former_size
    event = ("the job grows" if has_grown else "the job goes on") if grouping.is_growth else used
    say(f"{event}{start}: {', '.join(filter(None, changes)) or 'the hosts stay the same'}")
    if grouping.newcomers and not grouping.has_admitted and name == speaker(grouping):
        warn_of_open_door()


def speaker(grouping: Grouping) -> str:
    """The one host that says what the whole job is to hear once."""
    return next((seat for seat in grouping.seats if seat in grouping.former), grouping.seats[0])


@functools.cache
def warn_of_open_door() -> None:
    if not os.environ.get("RANKWATCH_TOKEN"):
        say(
            "warning: a new host joins, and RANKWATCH_TOKEN is not set, so whoever can write to "
            "the rendezvous's store can join this job and get its weights. Set the same secret "
            "there on all hosts."
        )


def _hosts(names: list[str], singular: str, plural: str) -> str:
    addresses = " and ".join(map(address_of, names))
    return addresses and f"{addresses} {singular if len(names) == 1 else plural}"
