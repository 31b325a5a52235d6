"""A host that finds the job running without it waits here, with its imports done."""

import contextlib
import socket
import sys
import time
from dataclasses import asdict, replace

from ..._util.warn import fail, say
from .grouping import Grouping, Host, Spare
from .heartbeat import Heartbeat
from .local_keepers import LocalKeepers
from .rendezvous import Rendezvous, View

_LOOK_EVERY = 0.01
#: When torchrun starts the job anew, those that ran it get this long to take their seats again.
_OTHERS_FIRST = 3.0
_CONNECT_TIMEOUT, _CONNECT_EVERY = 1.0, 3.0


class Standby:
    def __init__(
        self, rendezvous: Rendezvous, heartbeat: Heartbeat, local: LocalKeepers, host: Host
    ):
        self._rendezvous, self._heartbeat, self._local = rendezvous, heartbeat, local
        self._posted = Spare(host)
        self._tried_at = -_CONNECT_EVERY
        self._post(self._posted)
        heartbeat.start(is_spare=True)

    def wait(self, script_folder: str, read_timeout: float) -> View | None:
        """Returns the view in which this host has a seat, or ``None`` if no job runs any more."""
        heartbeat = self._heartbeat
        ran_at = known_at = time.monotonic()
        while True:
            self._local.hear(_LOOK_EVERY)
            if len(self._local.living()) < self._posted.host.size:
                sys.exit("rankwatch: a keeper of this spare has ended, so it leaves")
            if heartbeat.silence() > (
                self._rendezvous.timeout if heartbeat.error else read_timeout
            ):
                sys.exit("rankwatch: the rendezvous's store has gone, so this spare leaves")
            if heartbeat.latest is None:
                continue
            view = heartbeat.latest[0]
            if view.is_closed:
                say("the job has ended, and has not needed this spare")
                sys.exit(0)
            if not (view.state.complete and view.running()):
                if heartbeat.answered_at > ran_at + _OTHERS_FIRST:
                    return None
                continue
            ran_at = heartbeat.answered_at
            # An earlier job's record stays until this one's is written.
            if not view.is_foreign:
                known_at = ran_at
            elif ran_at > known_at + _OTHERS_FIRST:
                fail("this host cannot join: the job has another RANKWATCH_TOKEN or rankwatch")
            if grouping := view.grouping:
                name = self._rendezvous.name
                if name in grouping.seats and name not in grouping.refused:
                    return view
                self._prepare(grouping, script_folder)

    def _prepare(self, grouping: Grouping, script_folder: str) -> None:
        spare = self._posted
        is_done = self._local.import_ahead(grouping.imports, script_folder)
        if is_done and grouping.uses_state and not spare.is_warm:
            spare = replace(spare, is_warm=True)
        has_room = len(grouping.seats) < self._rendezvous.settings.max_nodes
        if spare.is_warm and has_room and spare.reached != grouping.round and self._reach(grouping):
            spare = replace(spare, reached=grouping.round)
        if spare != self._posted:
            self._post(spare)
            if not self._posted.is_warm:
                say("this spare has its imports done")
            self._posted = spare

    def _reach(self, grouping: Grouping) -> bool:
        """A host that is still cut off would only make the job stop for it, and then hang."""
        if grouping.master is None or time.monotonic() < self._tried_at + _CONNECT_EVERY:
            return False
        self._tried_at = time.monotonic()
        address, port = grouping.master
        with contextlib.suppress(OSError):
            socket.create_connection((address, port), _CONNECT_TIMEOUT).close()
            return True
        return False

    def _post(self, spare: Spare) -> None:
        self._rendezvous.post(f"spare/{spare.host.name}", asdict(spare))
