"""Runs the ``on_fault`` callbacks."""

import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from .. import _native
from .._util.warn import say

if TYPE_CHECKING:
    from .fault import Fault

_registered: list[Callable[["Fault"], object]] = []

#: Held while a traceback is printed, which the policy ``kill`` must not cut short.
_last_words = threading.Lock()


def register(callback: Callable[["Fault"], object]) -> None:
    _registered.append(callback)
    _native.want_callbacks()


def last_words() -> AbstractContextManager[bool]:
    _native.want_callbacks()
    return _last_words


def run() -> None:
    # Programs that a callback starts inherit the mask, and helper threads block every signal.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        for callback in list(_registered):
            _call(callback)
    finally:
        with _last_words:
            _native.tell_callbacks_done()


def _call(callback: Callable[["Fault"], object]) -> None:
    try:
        from .fault import Fault

        callback(Fault())
    except BaseException:
        say(f"warning: the callback {callback!r} failed:\n{traceback.format_exc().rstrip()}")
