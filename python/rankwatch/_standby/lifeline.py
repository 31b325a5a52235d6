"""Shows the keeper that a saver lives, however slow the disk, and ends the saver with the keeper.

The keeper of a preempted job detaches its saver, which then finishes by itself: mpirun kills each
rank's process group about a second after SIGTERM, and few saves are done by then.
"""

import contextlib
import os
import selectors
import socket
import threading
import time
from pathlib import Path

_HEARTBEAT = b"\0"
_BEAT_EVERY = 0.5
_LOOK_EVERY = 0.05


def start(keeper: socket.socket, state_dir: Path, patience_alone: float) -> None:
    def watch() -> None:
        try:
            if _beat_while_the_keeper_lives(keeper):
                _await_next_job(state_dir, patience_alone)
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _beat_while_the_keeper_lives(keeper: socket.socket) -> bool:
    """Says whether the saver has been detached."""
    is_detached = False
    selector = selectors.PollSelector()
    selector.register(keeper, selectors.EVENT_READ)
    with contextlib.suppress(ConnectionError):
        while True:
            if not selector.select(_BEAT_EVERY):
                # A keeper that is suspended reads nothing.
                with contextlib.suppress(BlockingIOError):
                    keeper.send(_HEARTBEAT, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            elif keeper.recv(1):
                is_detached = True
                os.setsid()
            else:
                break
    return is_detached


def _await_next_job(state_dir: Path, patience: float) -> None:
    """A job that has taken the lock reads the folder, so no save may appear there any more."""
    deadline, known = time.monotonic() + patience, _leases(state_dir)
    while time.monotonic() < deadline and _leases(state_dir) <= known:
        time.sleep(_LOOK_EVERY)


def _leases(state_dir: Path) -> set[str]:
    """The first part of a name stays as a lease is renewed."""
    try:
        return {name.partition("=")[0] for name in os.listdir(state_dir / ".lock")}
    except OSError:
        return set()
