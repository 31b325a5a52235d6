"""How hosts get from one grouping to the next.

1. Each host posts a report. Any host that has its side's reports writes the next grouping, with
   the spares that wait, and the first write wins.
2. Each host in that grouping posts that it is ready. If one does not, the others write another
   grouping without it.

A side that has too few hosts writes that down instead, so that all of it gives up together.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from .grouping import Grouping, Host, Progress, Report, Spare, pair_to_swap, read_report, seat
from .rendezvous import NoAnswerError, Rendezvous, View

_LOOK_EVERY = 0.01
#: How long a host with a heartbeat may take to report. Its keepers first put its slots together.
_SLOWEST_REPORT = 90.0
#: The smaller side of a partition, and one that lacks a rank's state, lets the other write first.
_HEAD_START = 2.0
#: No grouping is tried after this many seconds. The keepers wait longer.
_LONGEST = 180.0


@dataclass
class Agreed:
    """This host is in the grouping, with a seat or as a leaver, and all others are ready."""

    grouping: Grouping
    #: Of rank 0's store.
    port: int


class Evicted:
    """The job has gone on without this host."""


@dataclass
class Refused:
    why: str


Outcome = Agreed | Evicted | Refused


class Regrouping:
    def __init__(self, rendezvous: Rendezvous, open_store: Callable[[], int]) -> None:
        """`open_store` returns the port of a fresh store, if this host gets rank 0."""
        self._rendezvous, self._open_store = rendezvous, open_store
        self._name, self._began = rendezvous.name, time.monotonic()
        self._least, self._most = rendezvous.settings.min_nodes, rendezvous.settings.max_nodes
        #: Hosts that got a seat and did not take it.
        self._absent: set[str] = set()

    def ask(self, old: Grouping, report: Report, world_size: int) -> Outcome:
        """For a host that knows that its grouping is at an end."""
        try:
            self._post(old, report)
            return self._confirm(self._decide(old, report, world_size), old.round)
        except NoAnswerError as error:
            return Refused(str(error))

    def follow(self, old: Grouping, report: Report, limit: float) -> Outcome:
        """For a host that has no keeper left to tell it whether the job goes on."""
        try:
            self._post(old, report)
            others = set(old.seats) - {self._name}
            while self._is_open(view := self._rendezvous.read(), old.round):
                if self._age() > limit or others & view.waiting() or not others & view.running():
                    break
                time.sleep(_LOOK_EVERY)
            return self._confirm(view, old.round)
        except NoAnswerError as error:
            return Refused(str(error))

    def join(self, view: View) -> Outcome:
        """For a spare or a leaver that finds itself in the grouping of this view."""
        try:
            return self._confirm(view, view.state.round - 1)
        except NoAnswerError as error:
            return Refused(str(error))

    def _age(self) -> float:
        return time.monotonic() - self._began

    def _post(self, old: Grouping, report: Report) -> None:
        self._rendezvous.post(f"{old.round}/report/{self._name}", asdict(report))

    def _is_open(self, view: View, number: int) -> bool:
        """Whether it is still undecided what follows that round, for this host."""
        is_refused = view.grouping is None or self._name in view.grouping.refused
        return view.is_in(number) and not view.is_closed and not is_refused

    def _decide(self, old: Grouping, own: Report, world_size: int) -> View:
        reports = {self._name: own}
        while self._is_open(view := self._rendezvous.read(), old.round):
            assert view.grouping
            silent = set(old.seats).difference(reports)
            for name, fields in self._rendezvous.fetch(f"{old.round}/report", silent).items():
                reports[name] = read_report(fields)
            refused = view.grouping.refused
            side = [
                report
                for name, report in reports.items()
                if own.accepts(report) and name not in refused
            ]
            known = {rank for report in reports.values() for rank in report.ranks}
            # An unhealthy host is not lost, and has state to hand over.
            known.update(own.leaving if own.are_lost else ())
            is_awaited = len(known) < world_size and view.running().difference(reports)
            is_weak = 2 * len(side) < len(old.seats) or (
                view.grouping.uses_state and view.grouping.is_settled and not own.has_commit
            )
            wait = _SLOWEST_REPORT if is_awaited else _HEAD_START if is_weak else 0
            if self._age() >= wait:
                spares = self._rendezvous.spares(view)
                write = functools.partial(self._write_next, old.round, side, spares, world_size)
                return self._rendezvous.change(write)
            time.sleep(_LOOK_EVERY)
        return view

    def _write_next(
        self, number: int, side: list[Report], spares: list[Spare], world_size: int, view: View
    ) -> bool:
        if not self._is_open(view, number):
            return False
        old = view.grouping
        assert old
        progress = Progress(
            job=max(report.progress.job for report in side),
            attempt=max(report.progress.attempt for report in side) + 1,
            restarts_used=max(report.progress.restarts_used for report in side),
        )
        swapped = pair_to_swap(old.seats, side)
        partner = dict(zip(swapped, reversed(swapped), strict=True))
        draft = replace(
            old,
            seats=[partner.get(name, name) for name in old.seats],
            swapped=swapped,
            former=old.seats,
            former_size=world_size,
            progress=progress,
            is_growth=all(report.is_growth for report in side),
            has_admitted=old.has_admitted or (old.is_regrouped and bool(old.newcomers)),
            uses_state=old.uses_state or any(report.has_commit for report in side),
        )
        survivors = [report.host for report in side if report.is_healthy]
        leavers = [report.host for report in side if not report.is_healthy]
        if not old.is_settled:
            leavers += [host for host in old.leavers if host.name in view.living()]
        self._seat(view, draft, survivors, leavers, spares)
        return True

    def _write_again(self, number: int, ready: set[str], spares: list[Spare], view: View) -> bool:
        if not self._is_open(view, number):
            return False
        tried = view.grouping
        assert tried
        survivors = [host for host in tried.members if host.name in ready]
        leavers = [host for host in tried.leavers if host.name in ready]
        self._seat(view, tried, survivors, leavers, spares)
        return True

    def _seat(
        self,
        view: View,
        draft: Grouping,
        survivors: list[Host],
        leavers: list[Host],
        spares: list[Spare],
    ) -> None:
        assert view.grouping
        survivors = [host for host in survivors if host.name not in view.grouping.refused]
        free = view.waiting() - self._absent
        spares = [spare for spare in spares if spare.host.name in free]
        spares.sort(key=lambda spare: spare.reached != draft.round)
        empty = len(draft.seats) - len(survivors)
        extra = [spare for spare in spares[empty:] if spare.reached == draft.round]
        taken = [spare.host for spare in spares[:empty] + extra][: self._most - len(survivors)]
        members = seat(draft.seats, survivors, taken)
        if len(members) < self._least or self._age() > _LONGEST:
            view.grouping.refused += [host.name for host in survivors + leavers]
            return
        view.begin(
            replace(
                draft,
                round=draft.round + 1,
                seats=[host.name for host in members],
                hosts=members + leavers,
                master=None,
                is_settled=False,
                is_broken=False,
                refused=[],
            )
        )

    def _confirm(self, view: View, after: int) -> Outcome:
        while view.is_after(after):
            grouping = view.grouping
            if grouping is None or self._name not in [host.name for host in grouping.hosts]:
                return Evicted()
            if not self._is_open(view, grouping.round):
                break
            outcome = self._await_all(grouping)
            if isinstance(outcome, Agreed):
                return outcome
            view = outcome
        if view.grouping and self._name in view.grouping.refused:
            return Refused(f"--nnodes asks for {self._least} hosts, and too few spares wait")
        return Refused("the other hosts have left the rendezvous")

    def _await_all(self, grouping: Grouping) -> Agreed | View:
        rendezvous, topic = self._rendezvous, f"{grouping.round}/ready"
        port = self._open_store() if grouping.seats[0] == self._name else 0
        rendezvous.post(f"{topic}/{self._name}", port)
        ports, deadline = {self._name: port}, time.monotonic() + rendezvous.timeout
        names = {host.name for host in grouping.hosts}
        while True:
            ports |= rendezvous.fetch(topic, names.difference(ports))
            # A host that is late finds everyone ready for a round that has been given up.
            view = rendezvous.read()
            if not self._is_open(view, grouping.round):
                return view
            if len(ports) == len(names):
                return Agreed(grouping, ports[grouping.seats[0]])
            if time.monotonic() > deadline:
                self._absent |= names.difference(ports)
                spares = rendezvous.spares(view)
                write = functools.partial(self._write_again, grouping.round, set(ports), spares)
                return rendezvous.change(write)
            time.sleep(_LOOK_EVERY)
