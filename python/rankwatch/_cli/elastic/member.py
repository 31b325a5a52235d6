"""This host's part in the job: it regroups with the others, takes a seat, or leaves."""

import contextlib
import os
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..._state import handover
from ..._state.errors import StateError
from ..._util.warn import say
from . import news
from .grouping import Grouping, Host, Report
from .heartbeat import Heartbeat
from .launch import Launch
from .local_keepers import LocalKeepers
from .regroup import Agreed, Evicted, Outcome, Regrouping
from .rendezvous import NoAnswerError, Rendezvous, View
from .spare import Standby

_LOOK_EVERY = 0.01
#: The keepers know more than the agent does, so they get this long to speak first.
_KEEPERS_FIRST = 2.0
#: How long one keeper may take longer than another to put its slots together.
_SLOWEST_KEEPER = 60.0
_GROW_EVERY = 1.0
#: An unhealthy host keeps its state for the new workers so long at most.
_LONGEST_HANDOVER = 1800.0


@dataclass(frozen=True)
class Settings:
    restarts: int
    #: In seconds: how long a store or a host may take to answer, how long keepers may take to end
    #: after a fault, and torchrun's limit for a silent store.
    timeout: float
    hold: float
    read_timeout: float
    #: What Python puts first on the script's path.
    script_folder: str
    #: Where the rendezvous is, which tells the interface that leads to the other hosts.
    store_host: str | None


class OutOfTheJobError(Exception):
    """This host's keepers have nothing left to do, and torchrun may start new ones."""


class Member:
    def __init__(self, agent: Any, rendezvous: Rendezvous, settings: Settings) -> None:
        self._group, self._rendezvous, self._settings = agent._worker_group, rendezvous, settings
        self._name = rendezvous.name
        self.heartbeat, self.launch = Heartbeat(rendezvous), Launch(agent)
        self._commits = handover.CommitServer()
        self.local: LocalKeepers
        #: The last one in which this host had a seat.
        self.grouping: Grouping | None = None
        #: The job may go on without this host, which therefore must not close the rendezvous.
        self.is_leaving = False
        self.is_refused = False
        #: This agent holds the commit that this grouping began from, and no keeper has a safe one.
        self.is_holding = False
        self._broken_since: float | None = None
        self._grown_at = 0.0

    def begin(self, grouping: Grouping) -> None:
        self.grouping, self.is_leaving, self.is_refused = grouping, False, False
        self._broken_since = None
        self.heartbeat.start(is_spare=False)

    def stand_by(self) -> bool:
        """Waits as a spare. False if there is no job any more to wait for."""
        self.is_leaving, settings = True, self._settings
        say("the job runs without this host, which waits as a spare")
        try:
            while True:
                standby = Standby(self._rendezvous, self.heartbeat, self.local, self._host())
                if (view := standby.wait(settings.script_folder, settings.read_timeout)) is None:
                    return False
                if isinstance(outcome := self._regrouping().join(view), Agreed):
                    self._take_seat(outcome)
                    return True
        except NoAnswerError as error:
            sys.exit(f"rankwatch: {error}, so this spare leaves")
        finally:
            if self.is_leaving:
                self.local.dismiss()

    def tend(self) -> None:
        """Does what is due while the keepers run."""
        assert self.grouping
        view = self.heartbeat.latest[0] if self.heartbeat.latest else None
        if view and view.is_after(self.grouping.round):
            self._carry_out(self._regrouping().join(view))
        elif self.is_refused:
            return
        elif self.local.requests():
            self._regroup()
        elif self._settings.restarts and len(self.local.killed()) == len(self._group.workers):
            outcome = self._regrouping().follow(self.grouping, self._report(), self._settings.hold)
            self._carry_out(outcome)
        elif view and view.grouping:
            self._share(view.grouping)
            if self._is_broken(view, view.grouping):
                self._start_over()

    def wants_torchruns_restart(self) -> bool:
        """Whether the next round is torchrun's to make, by stopping the keepers."""
        if self.grouping is None or self.is_refused or self.heartbeat.latest is None:
            return False
        view, spares = self.heartbeat.latest
        if view.grouping is None or view.grouping.round != self.grouping.round:
            return not view.state.complete
        if view.waiting().intersection(view.grouping.seats).difference(view.grouping.refused):
            return True
        # With no State there is no commit to wait for.
        return bool(spares) and not (view.grouping.uses_state or self.local.has("has_state"))

    def save_what_is_held(self) -> None:
        """A grouping that ends before its first safe commit leaves the one that it began from."""
        folder = os.environ.get("RANKWATCH_STATE_DIR")
        if self.is_holding and folder and not self.local.has("is_safe"):
            try:
                self._commits.save(Path(folder))
            except StateError as error:
                say(f"warning: {error}")
        self._release()

    def _release(self) -> None:
        self.is_holding = False
        self._commits.release()

    def _regrouping(self) -> Regrouping:
        return Regrouping(self._rendezvous, self.launch.open_store)

    def _host(self) -> Host:
        spec, offer = self._group.spec, self._commits.offer(self._settings.store_host)
        return Host(self._name, spec.role, spec.local_world_size, self._commits.public_key, offer)

    def _ranks(self) -> list[int]:
        return [worker.global_rank for worker in self._group.workers]

    def _report(self) -> Report:
        assert self.grouping
        ranks, progress = self._ranks(), self.local.progress() or self.grouping.progress
        dead = [rank for local, rank in enumerate(ranks) if local not in self.local.living()]
        return Report(self._host(), progress, ranks, dead=dead)

    def _share(self, grouping: Grouping) -> None:
        """Tells the other hosts how far the job is, and the keepers that it is to grow."""
        is_safe = self.local.has("is_safe")
        if self.is_holding and is_safe:
            self._release()
        if grouping.seats[0] != self._name:
            return
        facts: dict[str, Any] = {"master": [self._group.master_addr, self._group.master_port]}
        facts |= {"imports": imports} if (imports := self.local.imports()) else {}
        facts |= {"uses_state": True} if self.local.has("has_state") else {}
        facts |= {"is_settled": True} if is_safe else {}
        self.heartbeat.amend(grouping.round, **facts)
        spares = self.heartbeat.latest[1] if self.heartbeat.latest else []
        has_room = len(grouping.seats) < self._rendezvous.settings.max_nodes
        is_due = time.monotonic() > self._grown_at + _GROW_EVERY
        if has_room and is_due and any(spare.reached == grouping.round for spare in spares):
            self._grown_at = time.monotonic()
            self.local.tell("grow")

    def _is_broken(self, view: View, grouping: Grouping) -> bool:
        """Keepers that have yet to meet cannot tell that a host is lost."""
        is_young = grouping.uses_state and not (grouping.is_settled or self.local.has("is_safe"))
        has_lost = grouping.is_broken or grouping.refused or set(grouping.seats) - view.running()
        if not (is_young and has_lost):
            self._broken_since = None
            return False
        self._broken_since = self._broken_since or time.monotonic()
        return time.monotonic() > self._broken_since + _KEEPERS_FIRST

    def _start_over(self) -> None:
        report = self._report()
        used = report.progress.restarts_used + 1
        say("a host was lost before the job was under way again")
        if used > self._settings.restarts:
            say(
                f"the job cannot go on: no restart is left of the {self._settings.restarts} allowed"
            )
            self.is_leaving = True
            raise OutOfTheJobError
        self._ask(replace(report, progress=replace(report.progress, restarts_used=used)))

    def _regroup(self) -> None:
        assert self.grouping
        request, ranks = self._await_requests(), self._ranks()
        for local, keeper in self.local.keepers.items():
            if keeper.request and keeper.slots:
                job, number = keeper.status["job"], self.grouping.round
                name = f"{number}-{keeper.request['commit']}"
                size = self._group.workers[0].world_size
                commit = handover.Commit(name, job, number, size)
                self._commits.hold(commit, keeper.slots)
                if keeper.compiled is not None:
                    self._commits.hold_compiled(commit, local, keeper.compiled)
                keeper.close_slots()
        report, asking = self._report(), self.local.requests()
        self._ask(
            replace(
                report,
                progress=replace(report.progress, restarts_used=request["restarts_used"]),
                leaving=request["leaving"],
                are_lost=request["reason"] == "Lost",
                is_growth=request["reason"] == "Growing",
                is_healthy=not any(ranks[local] in asking[local]["leaving"] for local in asking),
                is_suspect=not set(ranks).isdisjoint(request["suspects"]),
                has_commit=request["commit"] is not None,
            )
        )

    def _await_requests(self) -> dict[str, Any]:
        """Returns the one that has lost the fewest ranks. Keepers that it has lost are killed."""
        deadline, ranks = time.monotonic() + _SLOWEST_KEEPER, self._ranks()
        requests = self.local.requests()
        while True:
            requests |= self.local.requests()
            request = min(requests.values(), key=lambda request: len(request["leaving"]))
            lost = request["leaving"] if request["reason"] == "Lost" else []
            silent = [local for local in self.local.living() if local not in requests]
            if all(ranks[local] in lost for local in silent) or time.monotonic() > deadline:
                self.local.kill(silent)
                return request
            self.local.hear(_LOOK_EVERY)

    def _ask(self, report: Report) -> None:
        assert self.grouping
        if self.grouping.is_regrouped:
            self.heartbeat.amend(self.grouping.round, is_broken=True)
        size = self._group.workers[0].world_size
        self._carry_out(self._regrouping().ask(self.grouping, report, size))

    def _carry_out(self, outcome: Outcome) -> None:
        if isinstance(outcome, Agreed) and self._name in outcome.grouping.seats:
            return self._take_seat(outcome)
        self.is_leaving = True
        if isinstance(outcome, Agreed):
            say("this host is unhealthy, so it hands over its state and leaves")
            self._hand_over(outcome.grouping)
            sys.exit(1)
        if isinstance(outcome, Evicted):
            say("the job has gone on without this host")
            self._release()
            self.local.dismiss()
            raise OutOfTheJobError
        say(f"the job cannot go on: {outcome.why}")
        self.is_refused = True
        if not self.is_holding:
            self._release()
        if self.local.living() and not self.local.requests():
            raise OutOfTheJobError
        self.local.tell("refuse")

    def _admit(self, grouping: Grouping) -> tuple[handover.Plan, dict[str, str]]:
        plan = handover.plan([host.offer for host in grouping.hosts])
        keys = [host.key for host in grouping.members]
        ranks = grouping.ranks_of(self._name)
        return plan, self._commits.admit(plan, keys, ranks, grouping.world_size)

    def _take_seat(self, agreed: Agreed) -> None:
        grouping = agreed.grouping
        plan, given = self._admit(grouping)
        self.is_holding = plan.commit is not None
        own = dict.fromkeys(handover.VARIABLES) | given
        torchruns = self.launch.variables_in(grouping, self._name, agreed.port)
        self.local.seat({rank: own | torchruns[rank] for rank in torchruns}, grouping.progress)
        self.launch.note_pids()
        self.begin(grouping)
        if grouping.uses_state and not self.is_holding and self._name == news.speaker(grouping):
            reason = plan.reason or "no commit is whole on the hosts that are left"
            start = "its last save" if os.environ.get("RANKWATCH_STATE_DIR") else "the start"
            say(f"warning: {reason}, so the job goes back to {start}")
        start = ", from the last commit" if self.is_holding else ""
        news.announce(grouping, self._name, self._settings.restarts, start)

    def _hand_over(self, grouping: Grouping) -> None:
        """Stays until the job no longer needs the state that this host holds."""
        deadline = time.monotonic() + _LONGEST_HANDOVER
        is_needed = self._admit(grouping)[0].commit is not None
        self.local.dismiss()
        with contextlib.suppress(NoAnswerError):
            while is_needed and time.monotonic() < deadline:
                view = self._rendezvous.read()
                if view.is_after(grouping.round):
                    if not isinstance(outcome := self._regrouping().join(view), Agreed):
                        break
                    grouping = outcome.grouping
                    is_needed = self._admit(grouping)[0].commit is not None
                elif view.is_closed or not view.running() or not view.grouping:
                    break
                else:
                    is_needed = not view.grouping.is_settled
                time.sleep(10 * _LOOK_EVERY)
        self._release()
