"""Keeps a job that was set up anew from ending well with the result of a finished run.

A save does not know that its run had finished, since only the script knows where it ends. It shows
when the script exits without having trained.
"""

import atexit
import ctypes
import os
import sys
from pathlib import Path
from typing import Any

from ... import _native
from ..._runtime import exits
from ..._util.warn import say
from ..errors import StateError
from . import settings, weights


class Guard:
    """Made after a resume that has overridden the `ignored` settings or weights."""

    def __init__(self, save: Path, ignored: list[str], tensors: dict[str, Any]) -> None:
        self._save, self._ignored, self._tensors = save, ignored, tensors
        self._resumed = weights.take(tensors)
        self._commits, self._process = 0, os.getpid()
        atexit.register(self._at_exit)

    def sees_training(self) -> bool:
        """Called at a commit. One that changes no weight may be a script's last word."""
        self._commits += 1
        if self._commits == 1 and weights.take(self._tensors) == self._resumed:
            return False
        atexit.unregister(self._at_exit)
        return True

    def _at_exit(self) -> None:
        if os.getpid() != self._process or hasattr(sys, "last_value") or not _native.is_watched():
            return
        if _native.fault_is_open() or _native.is_preempted():
            return
        if weights.take(self._tensors) != self._resumed:
            return
        try:
            raise StateError(
                f"this job has trained nothing: its result is that of the finished run in "
                f"{self._save}, though {settings.listing(self._ignored)}. Use another --state-dir "
                "to start afresh, or add --resume-anyway to go on with this job's settings."
            )
        except StateError as error:
            say(f"error: {error}")
            exits.report_caught()
        # Python has settled its status. This changes it after all of Python's own clean-up.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
