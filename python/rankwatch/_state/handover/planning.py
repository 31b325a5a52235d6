"""Chooses the commit that the next round resumes from. All hosts come to the same plan."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

_MOST_NAMED = 8


class Commit(NamedTuple):
    #: The same on all hosts, and no other commit's.
    name: str
    #: The job that made it, as that job's saves name it.
    job: str
    #: The rendezvous's round in which that job ran.
    round: int
    world_size: int

    @property
    def key(self) -> str:
        return hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:16]


class Holder(NamedTuple):
    public_key: str
    address: str
    #: Of the rank's slot, in bytes.
    size: int


class Plan(NamedTuple):
    commit: Commit | None
    #: For each of the commit's ranks.
    holders: dict[int, list[Holder]]
    #: Why there is no commit. It is empty if no host holds any.
    reason: str = ""
    #: Counts the job's regroupings, with this one.
    number: int = 0


def offer(
    public_key: str, address: str, sizes: dict[Commit, dict[int, int]], last_plan: int
) -> dict[str, Any]:
    """It is public, and can pass through JSON."""
    held = [[list(commit), sorted(map(list, ranks.items()))] for commit, ranks in sizes.items()]
    return {"key": public_key, "address": address, "held": held, "last plan": last_plan}


def plan(offers: Iterable[dict[str, Any]]) -> Plan:
    """The newest commit of which these hosts hold every rank."""
    found: dict[Commit, dict[int, list[Holder]]] = {}
    hosts = sorted(offers, key=lambda host: str(host["key"]))
    number = max((host["last plan"] for host in hosts), default=0) + 1
    for host in hosts:
        for fields, sizes in host["held"]:
            for rank, size in sizes:
                holders = found.setdefault(Commit(*fields), {}).setdefault(rank, [])
                holders.append(Holder(host["key"], host["address"], size))
    reason = ""
    for commit in sorted(found, key=lambda commit: (commit.round, commit), reverse=True):
        gone = [rank for rank in range(commit.world_size) if rank not in found[commit]]
        if not gone:
            return Plan(commit, found[commit], "", number)
        reason = reason or f"the state of {_ranks(gone)} is gone from every host that held it"
    return Plan(None, {}, reason, number)


def _ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" if ranks[_MOST_NAMED:] else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_NAMED]))}{more}"
