"""Shows the keeper that a saver lives, however slow the disk, and ends the saver with the keeper.

The keeper of a preempted job detaches its saver, which then finishes by itself: mpirun kills each
rank's process group about a second after SIGTERM, and few saves are done by then. Savers and their
fork server are in another group.
"""

import contextlib
import os
import selectors
import socket
import threading
import time
from pathlib import Path

_HEARTBEAT = b"\0"
_DETACH = b"d"
_BEAT_EVERY = 0.5
_LOOK_EVERY = 0.05


def start(keeper: socket.socket, state_dir: Path, timeout: float, lease: str | None) -> None:
    """A detached saver has `timeout` seconds alone. Only rank 0's is given a `lease`."""

    def watch() -> None:
        try:
            if _outlives(keeper):
                deadline = time.monotonic() + timeout
                while time.monotonic() < deadline and (lease is None or _holds(state_dir, lease)):
                    time.sleep(_LOOK_EVERY)
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _outlives(keeper: socket.socket) -> bool:
    """Beats until the keeper has gone or cancels the save, and says whether to go on."""
    is_detached = False
    selector = selectors.PollSelector()
    selector.register(keeper, selectors.EVENT_READ)
    with contextlib.suppress(ConnectionError):
        while True:
            if not selector.select(_BEAT_EVERY):
                # A keeper that is suspended reads nothing.
                with contextlib.suppress(BlockingIOError):
                    keeper.send(_HEARTBEAT, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            elif (order := keeper.recv(1)) == _DETACH:
                is_detached = True
            else:
                return is_detached and not order
    return is_detached


def _holds(state_dir: Path, lease: str) -> bool:
    """A job that has taken the lock over reads the folder, so no save may appear there any more."""
    return any(name.startswith(lease) for name in os.listdir(state_dir / ".lock"))
