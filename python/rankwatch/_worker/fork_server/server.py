"""Takes the keeper's orders for new workers and savers."""

import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path
from typing import Any, NoReturn

from ... import _native
from ..._runtime import compiler, import_notes
from ..._util.handover import launch_environment, receive
from . import lifeline, preload
from .title import Title

#: For a fork server that has started afresh: the notes' descriptor, and how many it may follow.
_AFRESH = "_RANKWATCH_AFRESH"
#: Asks for an answer once the imports that are noted by now have been made.
_PROBE = b"probe"
_SHORTEST_NAP, _LONGEST_NAP = 0.05, 1.0


def serve(keeper: socket.socket, title: Title) -> tuple[socket.socket, preload.Preload]:
    """Returns only in a new worker, with its socket."""
    title.show("standby")
    if afresh := os.environ.pop(_AFRESH, None):
        notes_fd, limit = map(int, afresh.split())
    else:
        notes_fd, limit = receive(keeper)[1][0], sys.maxsize
    imports, offset, followed, nap = preload.Preload(), 0, 0, _SHORTEST_NAP
    while True:
        ordered = select.select([keeper], [], [], nap)[0]
        news, offset = import_notes.read(notes_fd, offset)
        nap = _SHORTEST_NAP if news else min(nap * 1.2, _LONGEST_NAP)
        for note in news[: limit - followed]:
            imports.follow(note)
            if not preload.can_fork():
                _start_afresh(keeper, notes_fd, followed)
            followed += 1
        if news:
            compiler.hash_sources()
        if not ordered:
            continue
        text, descriptors = receive(keeper)
        if text == _PROBE:
            with contextlib.suppress(ConnectionError):
                keeper.send(bytes(4))
            continue
        if not descriptors:
            os._exit(0)
        if _fork(keeper):
            keeper.close()
            os.close(notes_fd)
            own = socket.socket(fileno=descriptors[0])
            if order := json.loads(text):
                title.show("saver")
                _save(own, order["lifeline"], **order["save"])
            _await_start(own)
            return own, imports
        os.close(descriptors[0])


def _start_afresh(keeper: socket.socket, notes_fd: int, limit: int) -> NoReturn:
    for descriptor in (keeper.fileno(), notes_fd):
        os.set_inheritable(descriptor, True)
    variables = {_AFRESH: f"{notes_fd} {limit}", _native.FORK_SERVER: str(keeper.fileno())}
    os.execve(sys.executable, sys.orig_argv, launch_environment() | variables)


def _fork(keeper: socket.socket) -> bool:
    """Forks twice, so that the keeper adopts the new process. True in that process."""
    # A collection would write to every object, and so copy the pages that both share.
    gc.freeze()
    reader, writer = os.pipe()
    if (middle := os.fork()) == 0:
        os.close(reader)
        with contextlib.suppress(OSError):
            if (pid := os.fork()) == 0:
                os.close(writer)
                return True
            os.write(writer, pid.to_bytes(4, "little"))
        os._exit(0)
    os.close(writer)
    os.waitpid(middle, 0)
    # A detached saver needs no keeper.
    with contextlib.suppress(ConnectionError):
        keeper.send(os.read(reader, 4) or bytes(4))
    os.close(reader)
    return False


def _await_start(keeper: socket.socket) -> None:
    """A worker is forked ahead of the restart that needs it, which may never come."""
    try:
        length = int.from_bytes(keeper.recv(4, socket.MSG_WAITALL), "little")
        order = json.loads(keeper.recv(length, socket.MSG_WAITALL))
    except (ConnectionError, ValueError):
        os._exit(0)
    for name, value in order["variables"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    signal.pthread_sigmask(signal.SIG_SETMASK, order["blocked"])


def _save(
    keeper: socket.socket, alone: dict[str, Any], folder: list[int], **details: Any
) -> NoReturn:
    """Signals stay blocked here, since a save must outlast the job's SIGTERM."""
    status = 1
    try:
        descriptors = receive(keeper, 1)[1]
        state_dir = Path(os.fsdecode(bytes(folder)))
        lifeline.start(keeper, state_dir, **alone)
        from ..._state import errors
        from ..._state.disk import saver
        from ..._state.memory.contents import Contents

        try:
            saver.save(Contents(*descriptors), state_dir, **details)
            status = 0
        except errors.StateError as error:
            keeper.sendall(str(error).encode(errors="replace"))
    except Exception as error:
        keeper.sendall(repr(error).encode(errors="replace"))
    finally:
        os._exit(status)
