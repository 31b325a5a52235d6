"""How a new worker asks its host's agent for a commit's bytes.

The agent alone has the key and uses the network. The worker gets descriptors of memory, over a
socket on which each end checks the other's user.
"""

import contextlib
import json
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._util.handover import receive
from .fetcher import Fetcher, GoneError, in_background
from .held import Memory
from .planning import Commit

_TICKET = "_RANKWATCH_HANDOVER"
#: The keepers read this one: it lets them take the state folder from that job at once.
_REGROUPED_FROM = "_RANKWATCH_REGROUPED_FROM"
VARIABLES = (_TICKET, _REGROUPED_FROM)
#: Between two waits, signal handlers run and a ``Fault`` can be raised.
_PAUSE = 0.05
_CREDENTIALS = struct.Struct("iII")


class Ticket(NamedTuple):
    """What a worker is told at its launch. None of it is secret."""

    #: The number of the plan.
    regroupings: int
    #: None if the job resumes from disk.
    commit: Commit | None
    socket_name: str
    #: The commit's ranks that are on this host.
    at_hand: list[int]

    def variables(self) -> dict[str, str]:
        """With no commit to take over, the keepers wait for any old host that still saves."""
        return {_TICKET: json.dumps(self), _REGROUPED_FROM: self.commit.job if self.commit else "-"}

    @staticmethod
    def take() -> "Ticket | None":
        """A job that the script starts itself must not inherit it."""
        os.environ.pop(_REGROUPED_FROM, None)
        if not (text := os.environ.pop(_TICKET, "")):
            return None
        regroupings, commit, socket_name, at_hand = json.loads(text)
        return Ticket(regroupings, Commit(*commit) if commit else None, socket_name, at_hand)


def _is_same_user(connection: socket.socket) -> bool:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(packed)[1] == os.geteuid())


class Listener:
    """The agent's end, for the rest of its life."""

    def __init__(self, current: Callable[[], Fetcher | None]) -> None:
        self.name, self._current = f"rankwatch-handover-{secrets.token_hex(8)}", current
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.bind(f"\0{self.name}")
        self._socket.listen()
        in_background(self._listen)

    def _listen(self) -> None:
        while True:
            try:
                connection, _ = self._socket.accept()
            except OSError:  # Such as a lack of descriptors, which may pass.
                time.sleep(_PAUSE)
                continue
            if _is_same_user(connection):
                in_background(self._serve, connection)
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            while request := connection.recv(1024):
                self._answer(connection, **json.loads(request))

    def _answer(
        self, connection: socket.socket, key: str, what: str, rank: int, span: list[int]
    ) -> None:
        try:
            if (fetcher := self._current()) is None or fetcher.held.commit.key != key:
                raise GoneError.of(rank, "it has been released")
            if what == "span":
                memory, start = fetcher.span(rank, *span)
            elif what == "compiled":
                memory, start = fetcher.compiled(rank, *span), 0
            else:
                memory, start = (fetcher.slot if what == "slot" else fetcher.index)(rank), 0
        except GoneError as error:
            connection.send(str(error).encode(errors="replace"), socket.MSG_NOSIGNAL)
        else:
            socket.send_fds(connection, [str(start).encode()], [memory.descriptor])


class Agent:
    """The worker's end. Its methods raise `GoneError`."""

    def __init__(self, ticket: Ticket) -> None:
        assert ticket.commit is not None
        self.commit, self.at_hand = ticket.commit, set(ticket.at_hand)
        self._socket_name = ticket.socket_name
        self._socket: socket.socket | None = None

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()

    def slot(self, rank: int) -> Memory:
        return self._ask("slot", rank)[0]

    def index(self, rank: int) -> Any:
        return json.loads(self._whole("index", rank))

    def compiled(self, rank: int, local_rank: int) -> bytes:
        return bytes(self._whole("compiled", rank, local_rank))

    def read_into(self, room: memoryview, rank: int, offset: int) -> None:
        """Fills `room` with the bytes at this place in the rank's slot."""
        _fill(room, *self._ask("span", rank, offset, len(room)), rank)

    def _whole(self, what: str, rank: int, *more: int) -> bytearray:
        memory, _ = self._ask(what, rank, *more)
        whole = bytearray(memory.size)
        _fill(memoryview(whole), memory, 0, rank)
        return whole

    def _ask(self, what: str, rank: int, *span: int) -> tuple[Memory, int]:
        request = {"key": self.commit.key, "what": what, "rank": rank, "span": span}
        text = b""
        with contextlib.suppress(ConnectionError):
            if self._socket is None:
                self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                self._socket.connect(f"\0{self._socket_name}")
            if _is_same_user(self._socket):
                self._socket.send(json.dumps(request).encode(), socket.MSG_NOSIGNAL)
                answers = select.poll()
                answers.register(self._socket, select.POLLIN)
                while not answers.poll(_PAUSE * 1000):
                    pass
                text, descriptors = receive(self._socket)
                if descriptors:
                    return Memory(descriptors[0]), int(text)
        raise GoneError(text.decode()) if text else GoneError.of(rank, "the agent does not answer")


def _fill(room: memoryview, memory: Memory, offset: int, rank: int) -> None:
    while room:
        if not (count := os.preadv(memory.descriptor, [room], offset)):
            raise GoneError.of(rank, "it is cut short")
        room, offset = room[count:], offset + count
