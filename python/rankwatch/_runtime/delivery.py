"""Raises ``Fault`` in a thread that is not making a call: once, and not into a handler."""

import signal
import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any

from .. import _native
from .._util import stacks
from .._util.patching import wrap
from . import stack_sample

if TYPE_CHECKING:
    from .fault import Fault

_shielded: list[int] = []


def install() -> None:
    @wrap(sys, "unraisablehook")
    def raise_again(real: Any, discarded: Any) -> None:
        if is_fault(discarded.exc_value) and _native.fault_is_open():
            _native.owe_again(threading.get_ident())
        else:
            real(discarded)


def is_fault(error: object) -> bool:
    module = sys.modules.get("rankwatch._runtime.fault")
    return isinstance(error, getattr(module, "Fault", ()))


def fault_behind(error: object) -> BaseException | None:
    """The ``Fault`` that this exception is, or from which it follows."""
    seen = set()
    while isinstance(error, BaseException) and id(error) not in seen:
        if is_fault(error):
            return error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def follows_from_a_fault(error: object) -> bool:
    return fault_behind(error) is not None


def new_fault(*args: object) -> "Fault":
    from .fault import Fault

    if _native.take_unsampled():
        stack_sample.look()
    fault = Fault(*args)
    # The native side sets it as the error, which unlike `raise` chains nothing.
    fault.__context__ = sys.exc_info()[1]
    return fault


def tell_in_flight() -> None:
    """A call is about to be made with another exception in flight than the last, or with none."""
    error = sys.exc_info()[1]
    is_own = isinstance(error, Exception) and not follows_from_a_fault(error)
    _native.tell_in_flight(stacks.of_exception(error) if error is not None and is_own else None)


def raise_fault(*args: object) -> None:
    _native.serve(threading.get_ident())
    raise new_fault(*args)


class shield:
    """Keeps ``Fault`` back while this thread does something that must not be left half done."""

    # Not made with `contextlib`, whose frames Dynamo would try to compile.
    def __enter__(self) -> None:
        _shielded.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        _shielded.remove(threading.get_ident())


def _may_interrupt(thread: int, frame: FrameType | None) -> bool:
    handled = stack_sample.handled_in(thread)
    if thread in _shielded or _is_in_unraisablehook(frame):
        return False
    # A thread that makes its calls inside an `except` block is working, not handling.
    if handled is None or id(handled) == _native.handled_at_last_call():
        return True
    # These are the thread's one exception. After any other, `Fault` comes once it is handled.
    ends_the_script = isinstance(handled, KeyboardInterrupt | SystemExit)
    if ends_the_script or is_fault(handled) or _native.context_is_dead(False):
        _native.serve(thread)
    return False


def _is_in_unraisablehook(frame: FrameType | None) -> bool:
    """An exception raised there would be lost for good."""
    return frame is not None and frame.f_code.co_filename in (__file__, wrap.__code__.co_filename)


def _has_its_handler() -> bool:
    """Some scripts take over every signal that there is."""
    return signal.getsignal(_native.INTERRUPT_SIGNAL) is on_signal


def on_signal(_: int, frame: FrameType | None) -> None:
    thread = threading.get_ident()
    if thread in _native.owed() and _may_interrupt(thread, frame):
        raise_fault()


def deliver() -> None:
    """Runs on a helper thread, and again every few milliseconds while a thread is owed."""
    frames = sys._current_frames()
    for thread in _native.owed():
        if thread not in frames:
            _native.serve(thread)
        elif not _may_interrupt(thread, None):
            continue
        elif thread == threading.main_thread().ident and _has_its_handler():
            signal.pthread_kill(thread, _native.INTERRUPT_SIGNAL)
        else:
            fault = new_fault()
            if thread in _native.owed():
                _native.serve(thread)
                _native.raise_in(thread, type(fault))
    _lower_the_flag()


def _lower_the_flag() -> None:
    """Raises an exception in this thread from outside, and takes it.

    Up to Python 3.11, one flag for all threads says that such an exception is pending, until some
    thread takes one. While it is up, a thread that is profiled or traced spins at its next call.
    A thread whose exception is still pending raises the flag again when it gets the GIL.
    """
    try:
        _native.raise_in(threading.get_ident(), InterruptedError)
        (lambda: None)()
    except InterruptedError:
        return
