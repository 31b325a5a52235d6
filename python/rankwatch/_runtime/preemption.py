"""Keeps SIGTERM from ending a rank, or its data-loader workers, before the job has saved."""

import functools
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from .. import _native
from .._util.patching import wrap

#: A framework's own handler passes SIGTERM on through `_native.preempt`.
is_relayed = False


@functools.cache
def watch() -> None:
    _native.watch_sigterm()
    spare_loaders()


@functools.cache
def spare_loaders() -> None:
    """Loader workers and their fork server may start before the State is made, and stay."""
    wrap(BaseProcess, "start")(_start)


def _start(real: Any, process: Any) -> None:
    # Python does not see the native handler.
    is_ours = is_relayed or signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if not (is_ours and _native.is_watched()):
        real(process)
        return
    target: Any = getattr(process, "_target", None)
    method = process._start_method or multiprocessing.get_start_method()
    if getattr(target, "__name__", None) == "_worker_loop":
        process._target = functools.partial(_run_loader, os.getpid(), target)
    elif method == "forkserver":
        process._rankwatch_sigterm = _Unblock()
    else:
        real(process)
        return
    if method != "fork":
        # Its start would unblock the signal.
        resource_tracker.ensure_running()
    # The signal waits until the child has its handler. A fork server that starts now keeps it
    # blocked for good, as it must: when it dies, its children count as dead too.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        real(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Unblock:
    """Gives SIGTERM back to the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_UNBLOCK, [signal.SIGTERM])


def _run_loader(rank: int, target: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    from torch.utils.data._utils import signal_handling

    @wrap(signal_handling, "_set_worker_signal_handlers")
    def set_handlers(real: Any) -> None:
        real()
        _native.spare_loader(rank)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    target(*args, **kwargs)
