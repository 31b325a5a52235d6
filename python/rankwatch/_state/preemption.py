"""Keeps SIGTERM from ending a rank, or its data-loader workers, before the job has saved."""

import functools
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from .. import _native
from .._patching import wrap

#: A framework's own handler passes SIGTERM on through `_native.preempt`.
is_relayed = False


@functools.cache
def watch() -> None:
    _native.watch_sigterm()
    wrap(BaseProcess, "start")(_start)


def _start(real: Any, process: Any) -> None:
    target: Any = getattr(process, "_target", None)
    is_loader = getattr(target, "__name__", None) == "_worker_loop"
    if not (is_loader and _native.is_watched() and (is_relayed or _native.watches_sigterm())):
        real(process)
        return
    process._target = functools.partial(_run_loader, os.getpid(), target)
    # The signal waits until the child has its handler. A fork server would keep it blocked.
    method = process._start_method or multiprocessing.get_start_method()
    blocked = [] if method == "forkserver" else [signal.SIGTERM]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    try:
        real(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _run_loader(rank: int, target: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    from torch.utils.data._utils import signal_handling

    @wrap(signal_handling, "_set_worker_signal_handlers")
    def set_handlers(real: Any) -> None:
        real()
        _native.spare_loader(rank)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    target(*args, **kwargs)
