"""Reports an uncaught exception at once, and winds down as Python exits."""

import atexit
import os
import sys
import threading
from typing import Any

from .. import _native
from .._util import stacks
from .._util.errors import UnfixableError
from .._util.patching import wrap
from . import callbacks, delivery, events

_reported = False
#: The exit status is only known once Python has shut down, and this is a hint until then.
_status: int | None = None


def install() -> None:
    @wrap(sys, "excepthook")
    def excepthook(real: Any, *details: Any) -> None:
        with callbacks.last_words():
            _report_uncaught()
            real(*details)
            sys.stderr.flush()

    @wrap(threading, "excepthook")
    def thread_excepthook(real: Any, details: Any) -> None:
        with callbacks.last_words():
            # A thread that makes no calls can fail and leave the job healthy.
            if _native.has_issued() and isinstance(details.exc_value, Exception):
                _report(details.exc_value)
            real(details)

    @wrap(sys, "exit")
    def exit(real: Any, status: object = None, /) -> None:
        global _status
        _status = status & 0xFF if isinstance(status, int) else int(status is not None)
        real(status)

    @wrap(os, "_exit")
    def exit_at_once(real: Any, status: int) -> None:
        try:
            _native.await_hosts()
            # A sidecar may miss the status, and takes an end with no word for a kill.
            _native.tell_exiting(bool(status & 0xFF))
            # An ordinary exit waits in a native handler, which this one skips.
            status = _native.await_last_save(status)
        finally:
            real(status)

    threading._register_atexit(_after_the_script)  # type: ignore[attr-defined]
    atexit.register(wind_down)


def _after_the_script() -> None:
    """Runs before Python waits for other threads."""
    _report_uncaught()  # For scripts that replace the hook.
    if _native.is_watched() and _native.awaits_restart():
        from . import fast_exit

        fast_exit.spare_torch()


def _report_uncaught() -> None:
    global _reported
    error = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    if _reported or error is None or trace is None or not _native.is_watched():
        return
    # Debuggers and test runners set those variables too, for exceptions that they have caught.
    outermost = trace.tb_frame
    if outermost.f_back is None and outermost.f_globals.get("__name__") in ("__main__", "runpy"):
        _reported = True
        _report(error)
        _native.tell_exiting(True)


def report_early(error: BaseException) -> None:
    """For an exception on its way out, whose handler is about to make a call."""
    if not _native.fault_is_open():
        _report(error)
        _native.await_echo()


def report_caught() -> None:
    """For the exception that is being handled, by a launcher that ends the rank for it."""
    global _reported
    error = sys.exc_info()[1]
    if error is not None and not isinstance(error, SystemExit) and _native.is_watched():
        _reported = True
        _report(error)
        _native.tell_exiting(True)
        # The launcher is about to end the other ranks, so they must have heard by then.
        _native.await_echo()


def _report(error: BaseException) -> None:
    _native.serve(threading.get_ident())
    if _native.fault_is_open() and delivery.follows_from_a_fault(error):
        return
    # A dead context is the first cause, so it gets its chance to be reported first.
    _native.context_is_dead(True)
    if isinstance(error, UnfixableError):
        _native.tell_unfixable()
    _native.fail(stacks.of_exception(error))


def wind_down() -> None:
    if _native.is_watched():
        _native.serve(threading.get_ident())
        # The last kernels of a script that never waits for them may have failed.
        _native.context_is_dead(True)
        _native.tell_exiting(bool(_status))
        _native.await_echo()
        _native.wind_down()
        if _native.awaits_restart():
            from . import fast_exit

            fast_exit.leave(1 if _reported else _status or 0)
        for listener in events.exiting:
            listener()
