"""The agent's end of the line to its keepers: JSON messages, some with a descriptor."""

import contextlib
import json
import os
import selectors
import socket
import struct
import uuid
from dataclasses import dataclass, field
from typing import Any

from ..._util.handover import receive

#: Names the socket.
AGENT = "_RANKWATCH_AGENT"
#: Tells a keeper to start no worker until it has a seat.
SPARE = "_RANKWATCH_SPARE"
_LONGEST_MESSAGE = 1 << 20


@dataclass
class Keeper:
    """What one keeper has said since it last got a seat."""

    connection: socket.socket
    #: The descriptor of its import notes, and how much of them has been read.
    notes: int | None = None
    notes_read: int = 0
    #: Its job's name, attempt and used restarts, and how far its State has come.
    status: dict[str, Any] = field(default_factory=dict)
    #: Its wish for a new grouping, and the slots that came before that, by rank.
    request: dict[str, Any] | None = None
    slots: dict[int, int] = field(default_factory=dict)
    #: The descriptor of what its worker has compiled, which comes before that too.
    compiled: int | None = None
    #: The modules in its notes, and how many orders to import them it has yet to carry out.
    imports: list[str] = field(default_factory=list)
    importing: int = 0

    def replace_compiled(self, descriptor: int | None) -> None:
        if self.compiled is not None:
            os.close(self.compiled)
        self.compiled = descriptor

    def close_slots(self) -> None:
        while self.slots:
            os.close(self.slots.popitem()[1])
        self.replace_compiled(None)


class Line:
    def __init__(self) -> None:
        self.name = f"rankwatch-agent-{uuid.uuid4().hex}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + self.name)
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        #: By process id.
        self.keepers: dict[int, Keeper] = {}
        self._owed: dict[int, list[Any]] = {}

    def hear(self, pids: list[int], timeout: float) -> bool:
        """Says whether there was news. Only the processes with these ids may call."""
        has_news = False
        while ready := self._selector.select(timeout):
            has_news, timeout = True, 0
            for key, _ in ready:
                if key.data:
                    self._read(*key.data)
                else:
                    self._accept(pids)
        return has_news

    def tell(self, pid: int, message: Any) -> None:
        """A keeper that is still starting gets it later. One that has ended needs it no more."""
        if pid not in self.keepers:
            self._owed.setdefault(pid, []).append(message)
            return
        with contextlib.suppress(OSError):
            flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
            self.keepers[pid].connection.send(json.dumps(message).encode(), flags)
        if isinstance(message, dict) and "seat" in message:
            # It starts afresh, and calls again.
            del self.keepers[pid]

    def tell_all(self, message: Any) -> None:
        for pid in list(self.keepers):
            self.tell(pid, message)

    def _accept(self, pids: list[int]) -> None:
        connection = self._listener.accept()[0]
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid = struct.unpack("3I", credentials)[0]
        if pid not in pids:
            return connection.close()
        self.keepers[pid] = keeper = Keeper(connection)
        self._selector.register(connection, selectors.EVENT_READ, (pid, keeper))
        for message in self._owed.pop(pid, []):
            self.tell(pid, message)

    def _read(self, pid: int, keeper: Keeper) -> None:
        try:
            text, descriptors = receive(keeper.connection, _LONGEST_MESSAGE)
        except ConnectionError:
            text = b""
        if not text:
            return self._drop(pid, keeper)
        message = json.loads(text)
        match message.pop("kind"):
            case "notes" if descriptors:
                keeper.notes = descriptors[0]
            case "slot" if descriptors:
                keeper.slots[message["rank"]] = descriptors[0]
            case "compiled" if descriptors:
                keeper.replace_compiled(descriptors[0])
            case "status":
                keeper.status = message
            case "regroup":
                keeper.request = message
            case "imported":
                keeper.importing -= 1

    def _drop(self, pid: int, keeper: Keeper) -> None:
        self._selector.unregister(keeper.connection)
        keeper.connection.close()
        keeper.close_slots()
        if keeper.notes is not None:
            os.close(keeper.notes)
        if self.keepers.get(pid) is keeper:
            del self.keepers[pid]
