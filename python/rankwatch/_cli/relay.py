"""Prints for the keepers, whose own output torchrun may filter or send to files."""

import contextlib
import os
import socket
import struct
import threading
import uuid
from collections.abc import Iterator

RELAY = "_RANKWATCH_RELAY"
#: How many seconds the exit waits for texts that have been sent.
_LAST_TEXTS = 2


@contextlib.contextmanager
def relaying() -> Iterator[None]:
    """Afterwards a keeper is refused, and prints on its own stderr."""
    name = f"rankwatch-{uuid.uuid4().hex}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0" + name)
    listener.listen()
    os.environ[RELAY] = name
    server = threading.Thread(target=_serve, args=[listener], name="rankwatch-relay", daemon=True)
    server.start()
    try:
        yield
    finally:
        # Python takes long to exit, and a text that arrived in that time would never be read.
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RD)
        server.join(_LAST_TEXTS)


def _serve(listener: socket.socket) -> None:
    # Once it is shut down, the listener gives the callers that are waiting, and then fails.
    with listener, contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as sender, contextlib.suppress(OSError):
                _print_from(sender)


def _print_from(sender: socket.socket) -> None:
    credentials = sender.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    if struct.unpack("3I", credentials)[1] == os.geteuid():
        with sender.makefile("rb") as text, open(2, "wb", closefd=False) as stderr:
            stderr.write(text.read())
