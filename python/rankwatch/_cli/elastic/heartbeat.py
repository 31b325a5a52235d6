"""Keeps this host in the rendezvous, on a thread that alone may hang in the store."""

import math
import threading
import time
from typing import Any

from .grouping import Spare
from .rendezvous import Rendezvous, View

#: A spare must see its seat at once. Those that run hear of a loss from their keepers.
_SPARE_LOOKS_EVERY, _MEMBER_LOOKS_EVERY = 0.03, 0.5
_LAST_LOOK = 1.0


class Heartbeat:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        #: The last view, and the spares in it if the job has room for one.
        self.latest: tuple[View, list[Spare]] | None = None
        self.answered_at = time.monotonic()
        #: Why the store has not answered since.
        self.error: Exception | None = None
        self._amendments: tuple[int, dict[str, Any]] = (-1, {})
        self._is_spare: bool | None = None
        self._lock, self._woken = threading.Lock(), threading.Event()
        self._looking = threading.Lock()
        #: Counts the changes of role, so that a view from before one is dropped.
        self._turn = 0
        threading.Thread(target=self._run, name="rankwatch-heartbeat", daemon=True).start()

    def start(self, *, is_spare: bool) -> None:
        self._change_role(is_spare)

    def stop(self) -> None:
        self._change_role(None)
        # A thread that comes back from torch while Python exits would abort the process.
        if self._looking.acquire(timeout=_LAST_LOOK):
            self._looking.release()

    def amend(self, number: int, **fields: Any) -> None:
        """Sets these fields of that round's grouping, soon."""
        known = self._amendments[1] if self._amendments[0] == number else {}
        if known | fields != known:
            self._amendments = number, known | fields
            self._woken.set()

    def silence(self) -> float:
        return time.monotonic() - self.answered_at

    def _change_role(self, is_spare: bool | None) -> None:
        with self._lock:
            self._turn += 1
            self._is_spare, self.latest, self.answered_at = is_spare, None, time.monotonic()
        self._woken.set()

    def _edit(self, view: View) -> bool:
        if (is_spare := self._is_spare) is None or view.is_closed:
            return False
        is_due = view.beat(self._rendezvous.name, is_spare)
        number, fields = self._amendments
        if view.grouping and view.grouping.round == number:
            is_due |= any(getattr(view.grouping, name) != fields[name] for name in fields)
            vars(view.grouping).update(fields)
        return is_due

    def _look(self) -> None:
        rendezvous, turn = self._rendezvous, self._turn
        view = rendezvous.change_by(math.inf, self._edit)
        has_room = not self._is_spare and len(view.running()) < rendezvous.settings.max_nodes
        spares = rendezvous.spares(view) if has_room else []
        with self._lock:
            if turn == self._turn:
                self.latest, self.answered_at, self.error = (view, spares), time.monotonic(), None

    def _run(self) -> None:
        while True:
            self._woken.wait(_SPARE_LOOKS_EVERY if self._is_spare else _MEMBER_LOOKS_EVERY)
            self._woken.clear()
            try:
                with self._looking:
                    if self._is_spare is not None:
                        self._look()
            except Exception as error:
                self.error = error
                # torch prints each failure, so a store that has gone is not asked often.
                time.sleep(self._rendezvous.timeout)
