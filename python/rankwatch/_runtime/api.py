"""The calls that a script may make."""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

from .. import _native
from .._util import stacks
from .._util.warn import warn_once
from . import callbacks, delivery, sidecar

if TYPE_CHECKING:
    from .fault import Fault

Callback = TypeVar("Callback", bound=Callable[["Fault"], object])

_phase_ids = itertools.count()


def is_watched() -> bool:
    if not (_native.is_watched() or sidecar.is_due or sidecar.JOINED in os.environ):
        warn_once(
            "nothing watches this process, so rankwatch's calls do nothing: "
            "launch it with `rankwatch run` or `rankwatch exec`, or call rankwatch.install()",
            on_each_rank=True,
        )
    return _native.is_watched()


def on_fault(callback: Callback) -> Callback:
    """Has ``callback(fault)`` run once for each fault, on a helper thread. Use as a decorator."""
    if not callable(callback):
        raise TypeError(f"on_fault takes a function, not {type(callback).__name__}")
    if is_watched() or sidecar.is_due:
        callbacks.register(callback)
    return callback


def notify(error: BaseException | str) -> None:
    """Tells the other ranks that this one has failed. They get a ``Fault`` of kind ``declared``."""
    if isinstance(error, BaseException):
        name, text, frames = stacks.of_exception(error)
    elif isinstance(error, str):
        name, text, frames = "", stacks.encodable(error), []
    else:
        raise TypeError(f"notify takes an exception or a text, not {type(error).__name__}")
    if not (sidecar.start_if_due() or is_watched()):
        return
    _native.serve(threading.get_ident())
    if not (_native.fault_is_open() and delivery.follows_from_a_fault(error)):
        if not (stacks.mentions_cuda(text) and _native.context_is_dead(True)):
            _native.declare((name, text, frames or stacks.of_frame(sys._getframe())))
        _native.await_echo()


@contextlib.contextmanager
def phase(name: str, timeout: str | float | timedelta | None = None) -> Iterator[None]:
    """Names a stretch of the script, and lets others wait for it until ``timeout`` after entry."""
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if timeout == float("inf"):
        timeout = "never"
    is_watched()
    number = next(_phase_ids)
    try:
        limit = None if timeout is None else str(timeout)
        _native.enter_phase(number, stacks.encodable(str(name)), limit)
        yield
    finally:
        _native.leave_phase(number)
