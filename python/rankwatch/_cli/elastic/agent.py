"""torchrun's agent, with a `Member` that has the first word on what it does."""

import contextlib
import functools
import os
import random
import sys
import time
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, dynamic_rendezvous
from torch.distributed.launcher import api as launcher

from ..._util.patching import wrap
from ..._util.warn import say
from . import news
from .grouping import Grouping
from .line import AGENT, Line
from .local_keepers import LocalKeepers
from .member import Member, OutOfTheJobError, Settings
from .rendezvous import NoAnswerError, Rendezvous, View

#: Whatever the grace, a job ends this many seconds after its store has failed.
_LONGEST_WITHOUT_STORE = 60.0
_LOOK_EVERY = 0.5
#: From the end of a keeper's line until its exit can be seen.
_DYING = 0.03


class _JobRunsError(Exception):
    """The round that this host meant to join is complete."""


def install(settings: Settings) -> None:
    """Takes effect if the rendezvous is one with a compare-and-set: c10d or etcd-v2."""
    # A container that is started again has the same name and the same process id.
    dynamic_rendezvous.DynamicRendezvousHandler._node_desc_generator._local_id = (
        random.SystemRandom().randrange(10**9)
    )
    served: list[bool] = []

    @wrap(c10d_rendezvous_backend, "TCPStore")
    def connect(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        store = real(*args, **kwargs)
        served.append(bool(kwargs.get("is_master")))
        return store

    @wrap(launcher, "LocalElasticAgent")
    def make(real: Any, /, **kwargs: Any) -> Any:
        if isinstance(kwargs["spec"].rdzv_handler, dynamic_rendezvous.DynamicRendezvousHandler):
            return Agent(settings, any(served), **kwargs)
        return real(**kwargs)


class Agent(LocalElasticAgent):  # type: ignore[misc]
    def __init__(self, settings: Settings, serves_the_store: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._settings, self._serves_the_store = settings, serves_the_store
        self._handler = handler = kwargs["spec"].rdzv_handler
        self._hosts = Rendezvous(handler, os.environ.get("RANKWATCH_TOKEN", ""), settings.timeout)
        self._member, self._line = Member(self, self._hosts, settings), Line()
        os.environ[AGENT] = self._line.name
        # `_monitor_workers` returns healthy keepers only if torchrun is to restart them.
        handler.num_nodes_waiting = lambda: 1
        handler.shutdown = functools.partial(self._leave, lingers=True)
        wrap(dynamic_rendezvous._RendezvousJoinOp, "__call__")(self._join_unless_it_runs)

    def run(self, *args: Any) -> Any:
        member = self._member
        try:
            return super().run(*args)
        except SignalException:
            if member.is_leaving:
                self._leave(lingers=False)
            raise
        finally:
            member.is_leaving |= member.is_holding
            member.save_what_is_held()
            member.heartbeat.stop()

    def _join_unless_it_runs(self, real: Any, op: Any, context: Any, deadline: float) -> Any:
        view, last = self._hosts.view_of(context.state), self._member.grouping
        is_seated = context.node in context.state.participants
        is_torchruns = not (view.grouping and view.grouping.is_regrouped)
        # A host that has left this round waits for its end, as torchrun has it.
        is_new = view.is_after(last.round if last else -1) and not view.is_closed
        if is_new and not (is_seated and is_torchruns):
            raise _JobRunsError
        return real(op, context, deadline)

    def _initialize_workers(self, worker_group: Any) -> None:
        member, handler = self._member, self._handler
        member.save_what_is_held()
        while True:
            member.heartbeat.stop()
            # torchrun would keep the first round's store, and not tell a newcomer where it is.
            handler._bootstrap_store_info = handler._shared_tcp_store_server = None
            with contextlib.suppress(_JobRunsError):
                super()._initialize_workers(worker_group)
                return self._begin_torchruns_round()
            member.launch.start_spares()
            member.local = LocalKeepers(self._line, self._pcontext)
            if member.stand_by():
                return None
            self._stop_workers(worker_group)

    def _begin_torchruns_round(self) -> None:
        self._handler._stop_heartbeats()
        state, member = self._handler._state_holder.state, self._member
        seats = [repr(node) for node in sorted(state.participants, key=state.participants.get)]
        former = member.grouping.seats if member.grouping else seats
        grouping = Grouping(state.round, seats, former=former)
        if grouping.newcomers and news.speaker(grouping) == self._hosts.name:
            news.warn_of_open_door()
        self._hosts.unwritten = grouping
        member.local = LocalKeepers(self._line, self._pcontext)
        member.begin(grouping)

    def _monitor_workers(self, worker_group: Any) -> Any:
        member, heartbeat = self._member, self._member.heartbeat
        has_news = False
        while True:
            pause = _DYING if has_news else worker_group.spec.monitor_interval
            has_news = member.local.hear(pause)
            try:
                member.tend()
            except OutOfTheJobError:
                if not self._remaining_restarts:
                    sys.exit(1)
                result = RunResult(state=WorkerState.FAILED)
            else:
                # torchrun must not be the first to see that a keeper was killed.
                if has_news:
                    continue
                result = super()._monitor_workers(worker_group)
            if result.state != WorkerState.HEALTHY:
                self._await_the_store(result.is_failed())
                return result
            if member.wants_torchruns_restart():
                return result
            # If the store has gone with a host of the job, the keepers end it by themselves.
            limit = min(self._settings.hold, _LONGEST_WITHOUT_STORE)
            if heartbeat.error and heartbeat.silence() > limit and not member.is_refused:
                raise heartbeat.error

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        self._line.tell_all("refuse")
        super()._shutdown(*args, **kwargs)

    def _await_the_store(self, has_failed: bool) -> None:
        """torchrun is about to use it, and would hang if its host has vanished."""
        if has_failed and not self._remaining_restarts:
            return
        heartbeat, limit = self._member.heartbeat, self._settings.read_timeout
        while heartbeat.error is None:
            with contextlib.suppress(NoAnswerError):
                self._hosts.read()
                return
            if heartbeat.silence() > limit:
                self._member.save_what_is_held()
                say(f"torchrun's store has not answered for {limit} s, and all ranks have ended")
                os._exit(has_failed)
            time.sleep(_LOOK_EVERY)

    def _leave(self, *, lingers: bool) -> bool:
        """Takes the place of torchrun's last step, which closes the rendezvous for all hosts."""
        member, name = self._member, self._hosts.name
        number = member.grouping.round if member.grouping else None
        member.heartbeat.stop()

        def edit(view: View) -> bool:
            is_own = number is not None and view.is_in(number)
            is_last = is_own and not (member.is_refused or view.running() - {name})
            if is_last or not (member.is_leaving or (number is not None and view.is_after(number))):
                view.state.closed = True
            else:
                view.leave(name)
            return True

        def is_needed(view: View) -> bool:
            has_ended = member.is_refused and number is not None and view.is_in(number)
            return bool(view.running()) and not (view.is_closed or has_ended)

        try:
            view = self._hosts.change(edit)
            if lingers and self._serves_the_store and is_needed(view):
                say("this host serves the rendezvous, and stays for that until the job ends")
                while is_needed(self._hosts.read()):
                    time.sleep(_LOOK_EVERY)
        except NoAnswerError:
            return False
        return True
