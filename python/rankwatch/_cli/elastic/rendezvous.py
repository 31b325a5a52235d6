"""Reads and changes torchrun's rendezvous through its compare-and-set, and never waits for long.

The state stays torchrun's own, so that its first round and its ``--max-restarts`` work as ever. A
`Grouping` rides along as one more attribute.
"""

import copy
import pickle
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime, timezone
from typing import Any, TypeVar

from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _NodeDesc, _RendezvousState

from ..._util.patching import wrap
from .grouping import Grouping, Spare, address_of, read_grouping, read_spare
from .trust import Signer, load_state

Result = TypeVar("Result")


class NoAnswerError(Exception):
    """The store is silent, or has failed."""


def _node(name: str) -> Any:
    _, pid, number = name.rsplit("_", 2)
    return _NodeDesc(address_of(name), int(pid), int(number))


class View:
    """The rendezvous at one moment."""

    def __init__(self, state: Any, settings: Any, signer: Signer) -> None:
        self.state, self._settings = state, settings
        signed = getattr(state, "rankwatch", None)
        fields = signer.read("grouping", signed) if isinstance(signed, str) else None
        #: Hosts with another token, or of another version, have written it.
        self.is_foreign = signed is not None and fields is None
        self.grouping = read_grouping(fields) if fields and self.is_in(fields["round"]) else None

    def is_in(self, number: int) -> bool:
        return bool(self.state.complete and self.state.round == number)

    def is_after(self, number: int) -> bool:
        """Whether other workers have been started since that round's."""
        return bool(self.state.complete and self.state.round > number)

    @property
    def is_closed(self) -> bool:
        return bool(self.state.closed)

    def living(self) -> set[str]:
        """Those whose heartbeats torchrun would still count."""
        expiry = self._settings.keep_alive_interval * self._settings.keep_alive_max_attempt
        oldest = datetime.now(timezone.utc) - expiry
        return {repr(node) for node, beat in self.state.last_heartbeats.items() if beat >= oldest}

    def running(self) -> set[str]:
        return set(map(repr, self.state.participants)) & self.living()

    def waiting(self) -> set[str]:
        return set(map(repr, self.state.wait_list | self.state.redundancy_list)) & self.living()

    def beat(self, name: str, is_spare: bool) -> bool:
        """Renews a heartbeat, and a place that was lost with it. False if neither is due."""
        state, node, now = self.state, _node(name), datetime.now(timezone.utc)
        last = state.last_heartbeats.get(node)
        is_due = last is None or now - last >= self._settings.keep_alive_interval
        grouping = self.grouping
        if grouping and name in grouping.seats and name not in grouping.refused:
            is_due |= node not in state.participants
            state.participants[node] = grouping.seats.index(name)
        elif is_spare and state.complete:
            is_due |= node not in state.wait_list | state.redundancy_list
            self.remove(name)
            is_full = len(state.participants) >= self._settings.max_nodes
            (state.redundancy_list if is_full else state.wait_list).add(node)
        state.last_heartbeats[node] = now
        return is_due

    def remove(self, name: str) -> None:
        state, node = self.state, _node(name)
        state.participants.pop(node, None)
        state.last_heartbeats.pop(node, None)
        state.wait_list.discard(node)
        state.redundancy_list.discard(node)

    def leave(self, name: str) -> None:
        """As in torchrun, the next round opens when the last host has left this one."""
        self.remove(name)
        if self.state.complete and not self.state.participants:
            self.state.complete, self.state.round = False, self.state.round + 1

    def begin(self, grouping: Grouping) -> None:
        """Makes it the next round, complete at once. Those that ran and have no seat are out."""
        state, now = self.state, datetime.now(timezone.utc)
        for name in [*map(repr, state.participants), *grouping.seats]:
            self.remove(name)
        state.participants = {_node(name): seat for seat, name in enumerate(grouping.seats)}
        state.last_heartbeats |= {_node(host.name): now for host in grouping.hosts}
        state.round, state.complete, state.deadline = grouping.round, True, None
        self.grouping = grouping


class Rendezvous:
    """Each call raises `NoAnswerError` after `timeout` seconds."""

    def __init__(self, handler: Any, token: str, timeout: float) -> None:
        self.name, self.settings = repr(handler._this_node), handler.settings
        self.timeout = timeout
        #: Stands in for the record of a round that torchrun has made, until a host writes it.
        self.unwritten: Grouping | None = None
        self._store, self._backend = handler._store, handler._state_holder._backend
        self._signer = Signer(self.settings.run_id, token)
        for method in ("get_state", "set_state"):
            wrap(self._backend, method)(_checked)

    def view_of(self, state: Any) -> View:
        view, unwritten = View(state, self.settings, self._signer), self.unwritten
        if view.grouping is None and unwritten and view.is_in(unwritten.round):
            view.grouping = copy.deepcopy(unwritten)
        return view

    def read(self) -> View:
        return self.change(lambda view: False)

    def change(self, edit: Callable[[View], bool]) -> View:
        """Writes the view if `edit` says so. If another host wrote first, it edits that one's."""
        return self._bounded(lambda deadline: self.change_by(deadline, edit))

    def change_by(self, deadline: float, edit: Callable[[View], bool]) -> View:
        """As `change`, for a thread that may wait as long as the store takes."""
        found = self._backend.get_state()
        while time.monotonic() < deadline:
            pickled, token = found[:2] if found else (pickle.dumps(_RendezvousState()), None)
            view = self.view_of(load_state(pickled))
            if not edit(view):
                return self.view_of(load_state(pickled))
            if view.grouping:
                view.state.rankwatch = self._signer.sign("grouping", asdict(view.grouping))
            found = self._backend.set_state(pickle.dumps(view.state), token)
            if found and found[2]:
                return view
        raise NoAnswerError("the rendezvous's store does not answer")

    def post(self, subject: str, value: Any) -> None:
        """Beside the state, so that many hosts can write at once."""
        signed = self._signer.sign(subject, value)
        self._bounded(lambda _: self._store.set(self._key(subject), signed))

    def fetch(self, topic: str, names: set[str]) -> dict[str, Any]:
        """What those of these hosts have posted on a topic that have."""
        return self._bounded(lambda _: self._fetch(topic, names)) if names else {}

    def spares(self, view: View) -> list[Spare]:
        """Those that wait and know the token, the warm ones first."""
        seats = view.grouping.seats if view.grouping else []
        found = map(read_spare, self.fetch("spare", view.waiting().difference(seats)).values())
        return sorted(found, key=lambda spare: (not spare.is_warm, spare.host.name))

    def _fetch(self, topic: str, names: set[str]) -> dict[str, Any]:
        found = {}
        for name in names:
            subject = f"{topic}/{name}"
            if self._store.check([self._key(subject)]):
                signed = self._store.get(self._key(subject)).decode(errors="replace")
                found[name] = self._signer.read(subject, signed)
        return {name: value for name, value in found.items() if value is not None}

    def _key(self, subject: str) -> str:
        return f"rankwatch/{self.settings.run_id}/{subject}"

    def _bounded(self, call: Callable[[float], Result]) -> Result:
        """A call to a store whose host has vanished waits for as long as TCP tries."""
        results: queue.SimpleQueue[Result | Exception] = queue.SimpleQueue()
        deadline = time.monotonic() + self.timeout

        def run() -> None:
            try:
                results.put(call(deadline))
            except Exception as error:
                results.put(error)

        threading.Thread(target=run, name="rankwatch-store", daemon=True).start()
        try:
            result = results.get(timeout=self.timeout)
        except queue.Empty:
            raise NoAnswerError("the rendezvous's store does not answer") from None
        if isinstance(result, Exception):
            raise NoAnswerError(f"the rendezvous has failed ({result})") from result
        return result


def _checked(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torchrun unpickles what this returns."""
    found = real(*args, **kwargs)
    if found:
        load_state(found[0])
    return found
