"""Sees the exception that ends a rank, where a launcher's wrapper keeps it from Python's hooks."""

import multiprocessing.process
import os
import sys
import traceback
from types import ModuleType
from typing import Any

from .._util.patching import after_import, wrap
from . import exits


def install() -> None:
    after_import("ray.train.v2._internal.execution.worker_group.thread_runner", _watch_ray)
    if multiprocessing.parent_process() is not None:
        _watch_multiprocessing()


def _caller() -> str:
    """The module that has called a wrapped function."""
    return str(sys._getframe(3).f_globals.get("__name__"))


def _watch_ray(runner: ModuleType) -> None:
    @wrap(runner, "construct_user_exception_with_traceback")
    def describe(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        exits.report_caught()
        return real(*args, **kwargs)


def _watch_multiprocessing() -> None:
    def on_its_way_out(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _caller() in ("multiprocessing.process", "torch.multiprocessing.spawn"):
            exits.report_caught()
        return real(*args, **kwargs)

    # The first module prints the traceback, and the second hands it to the parent.
    for name in ("print_exc", "format_exc"):
        wrap(traceback, name)(on_its_way_out)

    @wrap(os, "_exit")
    def exit(real: Any, status: int) -> None:
        try:
            # A forked process ends here, and before Python 3.13 it runs no exit handlers.
            if _caller() in ("multiprocessing.popen_fork", "multiprocessing.forkserver"):
                exits.wind_down()
        finally:
            real(status)
