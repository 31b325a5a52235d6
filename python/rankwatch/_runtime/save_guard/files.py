"""Keeps ``open`` from emptying a checkpoint whose replacement is then refused."""

import builtins
import contextlib
import io
import os
import stat
import sys
import threading
from typing import Any

from ..._util.patching import BuiltinWrapper
from .. import delivery, taint

_OVERWRITING = ("wb", "bw", "wb+", "w+b", "bw+", "b+w", "+wb", "+bw")


class _Probe(threading.local):
    """While it is a list, a kept file that is asked for its descriptor adds itself to it."""

    found: "list[KeptFile] | None" = None


_probe = _Probe()


class KeptFile(io.FileIO):
    """A file that was opened to be overwritten, and is emptied only when it is first used."""

    # An exit before a restart closes other modules' files ahead of the buffers that feed this one.
    __module__ = "io"

    #: Why a writer has refused. What the script still writes is then only part of a checkpoint.
    refusal: str | None = None
    _is_kept = False

    def __init__(self, path: Any, mode: str, opener: Any) -> None:
        def keep(name: Any, flags: int) -> int:
            flags &= ~os.O_TRUNC
            return int(opener(name, flags)) if opener else os.open(name, flags, 0o666)

        self._created = None if opener or os.path.lexists(path) else os.path.abspath(path)
        self._handled_at_open = id(sys.exc_info()[1])
        super().__init__(path, mode, opener=keep)
        self._is_kept = stat.S_ISREG(os.fstat(super().fileno()).st_mode)

    def _empty(self) -> None:
        if self._is_kept:
            if self.refusal:
                delivery.raise_fault(self.refusal)
            super().truncate(0)
            self._is_kept = False

    def fileno(self) -> int:
        if _probe.found is None:
            self._empty()
        else:
            _probe.found.append(self)
        return super().fileno()

    def write(self, data: Any, /) -> int:
        self._empty()
        return super().write(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence != os.SEEK_CUR:
            self._empty()
        return super().seek(offset, whence)

    def truncate(self, size: int | None = None, /) -> int:
        self._empty()
        return super().truncate(size)

    def read(self, size: int | None = -1, /) -> bytes:
        self._empty()
        return super().read(size)

    def readall(self) -> bytes:
        self._empty()
        return super().readall()

    def readinto(self, buffer: Any, /) -> int | None:
        self._empty()
        return super().readinto(buffer)

    def close(self) -> None:
        try:
            if self._is_kept and not self.closed:
                error = sys.exc_info()[1]
                is_new = id(error) != self._handled_at_open
                if not (self.refusal or (is_new and delivery.follows_from_a_fault(error))):
                    self._empty()
                elif self._created:  # An empty file would pass for the newest checkpoint.
                    with contextlib.suppress(OSError):
                        os.unlink(self._created)
        finally:
            super().close()


def install() -> None:
    builtins.open = io.open = BuiltinWrapper(io.open, _open, "io")


def _open(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    mode = args[1] if len(args) > 1 else kwargs.get("mode")
    if mode in _OVERWRITING and taint.may_be_tainted():
        kept = _open_kept(*args, **kwargs)
        if kept is not None:
            return kept
    return real(*args, **kwargs)


def _open_kept(
    file: Any = None, mode: str = "", buffering: int = -1, *rest: Any, **more: Any
) -> io.IOBase | None:
    """None where the file is to be opened as usual."""
    opener = more.pop("opener", None)
    usual = {"encoding": None, "errors": None, "newline": None, "closefd": True}
    is_usual = all(value is usual.get(name, usual) for name, value in more.items())
    if not is_usual or any(value not in (None, True) for value in rest) or not _is_path(file):
        return None
    with contextlib.suppress(OSError):
        status = os.stat(file)
        if not stat.S_ISREG(status.st_mode):
            return None
        if status.st_size:
            taint.await_check()
    if not taint.is_tainted():
        return None
    raw = KeptFile(os.fspath(file), mode, opener)
    if buffering == 0:
        return raw
    size = buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE
    return io.BufferedRandom(raw, size) if "+" in mode else io.BufferedWriter(raw, size)


def _is_path(target: object) -> bool:
    return isinstance(target, str | bytes | os.PathLike)


def look_at(target: Any) -> tuple[bool, KeptFile | None]:
    """Whether a path or a stream leads to a regular file, and the kept file, if it is one."""
    kept: list[KeptFile] = []
    _probe.found = kept
    try:
        status = os.stat(target) if _is_path(target) else os.fstat(target.fileno())
    except (AttributeError, NotImplementedError, OSError, TypeError, ValueError):
        return _is_path(target), None
    finally:
        _probe.found = None
    return stat.S_ISREG(status.st_mode), kept[0] if kept else None
