"""What a State and a saver make of the keepers' lock on the state folder."""

import contextlib
import os
import time
from pathlib import Path

from ... import _native
from ..errors import StateError

#: Between two waits, signal handlers run and a ``Fault`` can be raised.
_PAUSE = 0.05
#: A job that lives has renewed its lease within this time.
_SILENCE = 5.0


def await_turn() -> None:
    """Keeps a State from reading a folder that another job still writes to.

    Called once the keeper has been told of the State.
    """
    while (refusal := _native.await_state_dir(_PAUSE)) is None:
        pass
    if refusal:
        raise StateError(refusal)


class Watch:
    """Keeps a cut-off host from saving into a folder that a later job has read already."""

    def __init__(self, folder: Path, job: str) -> None:
        self._folder, self._job = folder, job
        self._dead: set[str] = set()

    def _rivals(self) -> set[str]:
        """Other jobs' leases, if this job has none. A job that takes over removes all others."""
        names = []
        with contextlib.suppress(OSError):
            names = os.listdir(self._folder / ".lock")
        if any(name.startswith(f"{self._job}.") for name in names):
            return set()
        # A job into which this one's hosts have regrouped knows this one's saves for its own.
        return {name for name in names if name.split(".")[1:2] != [self._job]} - self._dead

    def refuse_if_taken_over(self) -> None:
        first, deadline = self._rivals(), time.monotonic() + _SILENCE
        while first and (rivals := self._rivals()):
            if rivals - first:
                raise StateError(
                    f"another job has taken over the state folder {self._folder}, so this one "
                    "leaves it alone."
                )
            if time.monotonic() > deadline:
                self._dead |= first
            time.sleep(_PAUSE)
