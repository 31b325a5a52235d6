"""This worker's connection to its keeper."""

import atexit
import faulthandler
import functools
import signal
import socket
import sys
import threading
from types import ModuleType
from typing import Any, NamedTuple

from .. import _native
from .._util.handover import receive
from .._util.patching import after_import
from . import delivery, events, gil_tasks


class Connection(NamedTuple):
    worker_config: _native.WorkerConfig
    #: The descriptors of the list of imports, of compiled code, and of the slots for commits.
    notes_fd: int
    compiled_fd: int
    slots: list[int]
    #: On which the keeper answers a State.
    state_socket: int


connection: Connection | None = None


@functools.cache
def import_recorder() -> Any:
    from .import_notes import ImportRecorder

    assert connection is not None
    return ImportRecorder(connection.notes_fd)


def connect(keeper: socket.socket) -> Connection:
    global connection
    descriptors = receive(keeper, 1)[1]
    if not descriptors:
        raise ConnectionError("its keeper has ended")
    state_socket, ring, dump, imports, compiled, *slots = descriptors
    if not faulthandler.is_enabled():
        faulthandler.enable(dump)
    if signalled := threading.current_thread() is threading.main_thread():
        signal.signal(_native.INTERRUPT_SIGNAL, delivery.on_signal)
        # Lightning sets every signal back to what Python knows of, and the default here kills.
        signal.signal(_native.DUMP_SIGNAL, lambda *_: faulthandler.dump_traceback(dump))
        # Python puts that default back before it frees its modules, when the keeper may still ask.
        atexit.register(signal.signal, _native.DUMP_SIGNAL, signal.SIG_IGN)
    worker_config = _native.connect(keeper.detach(), ring, signalled, gil_tasks)
    faulthandler.register(_native.DUMP_SIGNAL, dump)
    _native.set_debugging("pydevd" in sys.modules)
    connection = Connection(worker_config, imports, compiled, slots, state_socket)
    if worker_config.state_dir is not None:
        # A fork server, or persistent loader workers, may start before State().
        after_import("multiprocessing", _spare_loaders)
    return connection


def await_turn_as_standby(host_memory: int, gpu_memory: int) -> None:
    global connection
    assert connection is not None
    _native.tell_standby_waits(host_memory, gpu_memory)
    while (worker_config := _native.await_turn(1)) is None:
        pass
    connection = connection._replace(worker_config=worker_config)
    for listener in events.standby_takes_over:
        listener()


@functools.cache
def await_pool() -> tuple[_native.Pool | None, int | None]:
    """The host's pool and the descriptor of its memory, once the keeper has heard of a State."""
    assert connection is not None
    with socket.socket(fileno=connection.state_socket) as keeper:
        keeper.setblocking(True)
        descriptors = _native.connect_gpu_slots(receive(keeper, 1)[1])
    return (_native.Pool(*descriptors), descriptors[1]) if descriptors else (None, None)


def _spare_loaders(_: ModuleType) -> None:
    from . import preemption

    preemption.spare_loaders()
