"""Names a process in `ps`. The fork server and the savers have the worker's command line."""

import contextlib
from pathlib import Path

_NAME = Path("/proc/self/comm")


class Title:
    """Where /proc does not allow a change, the process keeps the title that it has."""

    def __init__(self) -> None:
        self._name, self._arguments, self._address = b"", b"", 0
        with contextlib.suppress(OSError, IndexError):
            self._name = _NAME.read_bytes().removesuffix(b"\n")
            self._arguments = Path("/proc/self/cmdline").read_bytes()
            # Field 48, counting from the process id.
            self._address = int(
                Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45]
            )

    def show(self, role: str) -> None:
        """The title has only the room of the command line, which Python no longer reads."""
        room = len(self._arguments) - 1
        title = f"rankwatch {role}:".encode()
        rest = self._arguments.partition(b"\0")[2].replace(b"\0", b" ")
        self._write(f"rw-{role}".encode(), (title + b" " + rest)[:room].ljust(room, b"\0"))

    def restore(self) -> None:
        self._write(self._name, self._arguments)

    def _write(self, name: bytes, arguments: bytes) -> None:
        with contextlib.suppress(OSError):
            _NAME.write_bytes(name)
        if self._address:
            with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
                memory.seek(self._address)
                memory.write(arguments)
