"""Makes a worker's imports in the fork server, each as the worker made it."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from ..._runtime.edits import file_of
from ..._runtime.import_notes import (
    HOOKS,
    MULTIPROCESSING,
    PACKAGES,
    Note,
    completed,
    origin_of,
    package_of,
)

_CUDA_NOT_INITIALIZED = 3


@dataclass
class Batch:
    """The packages that one import statement of the script brings."""

    note: Note
    #: With their origins.
    packages: dict[str, str] = field(default_factory=dict)
    #: The names of all their modules.
    modules: list[str] = field(default_factory=list)
    #: The variables that Python code has read meanwhile.
    reads: set[str] = field(default_factory=set)
    #: And those that it has set.
    writes: dict[str, str] = field(default_factory=dict)


class Preload:
    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self._before = self._tops = _loaded()
        self._versions: dict[str, tuple[int, int] | None] = {}
        self._note_versions()

    def changed_file(self) -> str | None:
        """One whose module is loaded here as it no longer is on disk."""
        return next((file for file, was in self._versions.items() if _version(file) != was), None)

    def _note_versions(self) -> None:
        for module in list(sys.modules.values()):
            if (file := file_of(module)) and file not in self._versions and os.path.isabs(file):
                self._versions[file] = _version(file)

    def dependencies(self) -> set[str]:
        """The other top-level modules that have come along."""
        return self._tops - self._before - PACKAGES

    def follow(self, given: Note) -> None:
        if given.module == MULTIPROCESSING:
            import_module(MULTIPROCESSING)
            return
        written = {name: value for batch in self.batches for name, value in batch.writes.items()}
        if (note := completed(given, {**os.environ, **written})) is None:
            return
        package = package_of(note.module)
        is_done = note.module in sys.modules and note.module != HOOKS
        if package == "rankwatch":
            fits = "torch" in sys.modules
        else:
            fits = origin_of(package) == note.origin
        if is_done or not fits:
            return
        before, batch = _loaded(), Batch(note)
        # An import that fails here has failed in the worker too, and will again.
        with _as_noted(batch), _silence(), contextlib.suppress(Exception, SystemExit):
            module = import_module(note.module)
            if note.module == HOOKS:
                module.watchable_classes()
        self._tops = _loaded()
        self._note_versions()
        batch.packages = {name: origin_of(name) for name in (self._tops - before) & PACKAGES}
        if package in batch.packages or not self.batches:
            self.batches.append(batch)
        else:
            owner = next(
                (earlier for earlier in self.batches if package in earlier.packages),
                self.batches[-1],
            )
            owner.packages |= batch.packages
            owner.writes |= batch.writes
        for batch in self.batches:
            batch.modules = [name for name in sys.modules if package_of(name) in batch.packages]


def can_fork() -> bool:
    """A fork loses threads, and cannot use CUDA once its parent has."""
    if threading.active_count() > 1:
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        status: int = driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))
    except (OSError, AttributeError):
        return True
    return status == _CUDA_NOT_INITIALIZED


def _loaded() -> set[str]:
    return set(map(package_of, list(sys.modules)))


def _version(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _set_environ(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


@contextlib.contextmanager
def _as_noted(batch: Batch) -> Iterator[None]:
    note, own, cpus = batch.note, dict(os.environ), os.sched_getaffinity(0)
    cwd = os.open(".", os.O_PATH)
    # With this, `torch.cuda.is_available()` leaves CUDA alone.
    given = {**note.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    _set_environ(given)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, note.cpus)
        os.chdir(note.cwd)
    try:
        with _recording(batch.reads):
            yield
    finally:
        batch.writes = {
            name: value for name, value in os.environ.items() if given.get(name) != value
        }
        _set_environ(own)
        os.fchdir(cwd)
        os.close(cwd)
        os.sched_setaffinity(0, cpus)


@contextlib.contextmanager
def _recording(reads: set[str]) -> Iterator[None]:
    """A copy of the whole environment does not count, or every restart would be cold."""
    environ: Any = type(os.environ)
    real_getitem, real_iter = environ.__getitem__, environ.__iter__
    #: The names that a copy has listed and is yet to read, the next one last.
    to_copy: list[str | bytes] = []

    def iterate(self: Any) -> Any:
        to_copy[:] = reversed(list(real_iter(self)))
        return real_iter(self)

    def getitem(self: Any, key: str | bytes) -> Any:
        if to_copy[-1:] == [key]:
            to_copy.pop()
        elif isinstance(key, (str, bytes)):
            reads.add(os.fsdecode(key))
        return real_getitem(self, key)

    def recorded(method: Any) -> Any:
        def read(self: Any, key: str | bytes, *args: Any, **kwargs: Any) -> Any:
            reads.add(os.fsdecode(key))
            return method(self, key, *args, **kwargs)

        return read

    environ.get, environ.__contains__ = recorded(environ.get), recorded(environ.__contains__)
    environ.__getitem__, environ.__iter__ = getitem, iterate
    try:
        yield
    finally:
        environ.__getitem__, environ.__iter__ = real_getitem, real_iter
        del environ.get, environ.__contains__


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """The worker has already printed whatever these imports have to say."""
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "wb") as nowhere:
        for descriptor in kept:
            os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, copy in kept.items():
            os.dup2(copy, descriptor)
            os.close(copy)
