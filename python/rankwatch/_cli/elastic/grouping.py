"""Which hosts run the job, and what they tell each other when that has to change."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Host:
    #: torchrun's name for its agent: the address, a process id and a number.
    name: str
    role: str
    #: How many ranks it runs.
    size: int
    #: The public key with which it fetches state, and what it holds for others.
    key: str
    offer: Any


@dataclass(frozen=True)
class Spare:
    host: Host
    #: Its imports are done.
    is_warm: bool = False
    #: The round whose rank 0 it has reached. A job does not stop to grow for less.
    reached: int | None = None


@dataclass(frozen=True)
class Progress:
    """What the next grouping's keepers go on from."""

    job: str = ""
    attempt: int = 0
    restarts_used: int = 0


@dataclass(frozen=True)
class Report:
    """What a host says when its grouping is at an end."""

    host: Host
    progress: Progress
    ranks: list[int]
    #: The ranks that its keepers have found lost or unhealthy.
    leaving: list[int] = field(default_factory=list)
    #: They do not answer. Otherwise their hosts report too.
    are_lost: bool = False
    is_growth: bool = False
    #: Its own ranks whose keepers were killed. It can start new ones.
    dead: list[int] = field(default_factory=list)
    is_healthy: bool = True
    #: A fault has come twice on it, so it is to swap places with another host.
    is_suspect: bool = False
    #: The keepers that it reaches hold every rank of a commit.
    has_commit: bool = False

    def accepts(self, other: "Report") -> bool:
        """Whether the other host is on this side, if the network is split."""
        accused = set(other.ranks).intersection(self.leaving).difference(other.dead)
        return not accused or other.leaving == self.leaving


@dataclass
class Grouping:
    """One round of the rendezvous. It is kept in torchrun's own record of that."""

    round: int
    #: The hosts' names, in the order of their ranks.
    seats: list[str]
    #: Rank 0's store, once that is known.
    master: list[Any] | None = None
    #: The seated hosts and the leavers. Empty if torchrun made the grouping.
    hosts: list[Host] = field(default_factory=list)
    #: The seats and the world size before.
    former: list[str] = field(default_factory=list)
    former_size: int = 0
    progress: Progress = field(default_factory=Progress)
    #: Nothing had failed.
    is_growth: bool = False
    #: The suspect host and the one with which it has swapped places, if so.
    swapped: list[str] = field(default_factory=list)
    #: An earlier grouping has taken a newcomer.
    has_admitted: bool = False
    uses_state: bool = False
    #: What a spare imports ahead of time.
    imports: list[str] = field(default_factory=list)
    #: It no longer needs the commit that it began from.
    is_settled: bool = True
    #: One of its hosts has asked for the next, before it was settled.
    is_broken: bool = False
    #: The hosts that have found no way on, and must not be seated.
    refused: list[str] = field(default_factory=list)

    @property
    def is_regrouped(self) -> bool:
        return bool(self.hosts)

    @property
    def members(self) -> list[Host]:
        return self.hosts[: len(self.seats)]

    @property
    def leavers(self) -> list[Host]:
        """Unhealthy hosts, which stay only to hand over their state."""
        return self.hosts[len(self.seats) :]

    @property
    def newcomers(self) -> list[str]:
        return [name for name in self.seats if name not in self.former]

    @property
    def world_size(self) -> int:
        return sum(host.size for host in self.members)

    def ranks_of(self, name: str, role: str | None = None) -> range:
        """With a `role`, the ranks among the hosts of that role."""
        first = 0
        for host in self.members:
            if host.name == name:
                return range(first, first + host.size)
            first += host.size if role in (None, host.role) else 0
        return range(0)


def address_of(name: str) -> str:
    return name.rsplit("_", 2)[0]


def seat(seats: list[str], survivors: list[Host], spares: list[Host]) -> list[Host]:
    """Spares fill the empty seats, so that survivors keep theirs. If too few do, all move up."""
    staying = {host.name: host for host in survivors}
    if len(survivors) + len(spares) < len(seats):
        return [staying[name] for name in seats if name in staying] + spares
    unseated = iter(spares)
    filled = [staying[name] if name in staying else next(unseated) for name in seats]
    return filled + list(unseated)


def pair_to_swap(seats: list[str], side: list[Report]) -> list[str]:
    """The suspect, and the next host of its kind. At equal sizes, no other rank moves."""
    hosts = {report.host.name: report.host for report in side}
    suspect = next((report.host for report in side if report.is_suspect), None)
    if suspect is None or hosts.keys() != set(seats):
        return []
    place = seats.index(suspect.name)
    for name in seats[place + 1 :] + seats[:place][::-1]:
        if (hosts[name].role, hosts[name].size) == (suspect.role, suspect.size):
            return [suspect.name, name]
    return []


def read_spare(fields: dict[str, Any]) -> Spare:
    return replace(Spare(**fields), host=Host(**fields["host"]))


def read_report(fields: dict[str, Any]) -> Report:
    host, progress = Host(**fields["host"]), Progress(**fields["progress"])
    return replace(Report(**fields), host=host, progress=progress)


def read_grouping(fields: dict[str, Any]) -> Grouping:
    hosts, progress = [Host(**host) for host in fields["hosts"]], Progress(**fields["progress"])
    return replace(Grouping(**fields), hosts=hosts, progress=progress)
