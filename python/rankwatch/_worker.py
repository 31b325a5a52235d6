"""Sets a worker up, and connects it to its keeper."""

import faulthandler
import functools
import os
import signal
import socket
import sys
import threading
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

from . import _delivery, _exits, _gil_tasks, _native, _saving, _secrets
from ._handover import receive
from ._patching import after_import, wrap
from ._torch import layers
from ._warn import warn_once


class Connection(NamedTuple):
    worker_config: _native.WorkerConfig
    #: The descriptors of the list of imports, and of the slots for commits.
    notebook: int
    slots: list[int]


connection: Connection | None = None


def start() -> None:
    """For a process that a keeper has started, before its script."""
    prepare()
    if _native.FORK_SERVER in os.environ:
        _start_warm(_inherited(_native.FORK_SERVER))
    else:
        _start_cold(_inherited(_native.SOCKET))


def _inherited(variable: str) -> socket.socket:
    descriptor = int(os.environ.pop(variable))
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)


def _start_cold(keeper: socket.socket) -> None:
    if connect(keeper).worker_config.followed:
        sys.meta_path.insert(0, notebook())
    if not find_spec("torch"):
        warn_once("torch is not installed, so no collective is watched: install PyTorch 2.8+")


def _start_warm(keeper: socket.socket) -> None:
    try:
        from ._fork_server import server, shelf

        keeper, stock = server.serve(keeper)
        connect(keeper)
        sys.meta_path[:0] = [shelf.Shelf(stock), notebook()]
    except BaseException as error:
        # Neither the fork server nor a worker that nothing watches may go on to run the script.
        warn_once(f"the fork server has failed: {error!r}", on_each_rank=True)
        os._exit(1)


@functools.cache
def notebook() -> Any:
    from ._fork_server.notes import Notebook

    assert connection is not None
    return Notebook(connection.notebook)


@functools.cache
def prepare() -> None:
    """What is in place before torch is imported. It does nothing until there is a keeper."""
    _delivery.install()
    _exits.install()
    _saving.install()
    _secrets.install()
    layers.install()
    after_import("torch.distributed.distributed_c10d", _watch_torch)
    after_import("pdb", _pause_limits_at_the_prompt)
    after_import("pydevd", lambda _: _native.set_debugging(True))


def connect(keeper: socket.socket) -> Connection:
    global connection
    descriptors = receive(keeper, 1)[1]
    if not descriptors:
        raise ConnectionError("its keeper has ended")
    ring, dump, imports, *slots = descriptors
    if not faulthandler.is_enabled():
        faulthandler.enable(dump)
    if signalled := threading.current_thread() is threading.main_thread():
        signal.signal(_native.INTERRUPT_SIGNAL, _delivery.on_signal)
        # Lightning sets every signal back to what Python knows of, and the default here kills.
        signal.signal(_native.DUMP_SIGNAL, lambda *_: faulthandler.dump_traceback(dump))
    worker_config = _native.connect(keeper.detach(), ring, signalled, _gil_tasks)
    faulthandler.register(_native.DUMP_SIGNAL, dump)
    _native.set_debugging("pydevd" in sys.modules)
    connection = Connection(worker_config, imports, slots)
    if worker_config.state_dir is not None:
        # A fork server, or persistent loader workers, may start before State().
        after_import("multiprocessing", _spare_loaders)
    return connection


def _spare_loaders(_: ModuleType) -> None:
    from ._state import preemption

    preemption.spare_loaders()


def _watch_torch(c10d: ModuleType) -> None:
    from ._torch import lifecycle, shrinking

    lifecycle.install(c10d)
    shrinking.install(c10d)


def _pause_limits_at_the_prompt(pdb: ModuleType) -> None:
    @wrap(pdb.Pdb, "interaction")
    def interaction(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        _native.set_debugging(True)
        try:
            return real(*args, **kwargs)
        finally:
            _native.set_debugging(False)
