"""Corrects what torchrun makes of the keepers, which it takes for ordinary workers."""

import os
import signal
import sys
import threading
import time
from typing import Any

from torch.distributed.elastic.multiprocessing.api import SubprocessContext
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

from .._native import PREEMPTED
from .._util.patching import wrap
from .._util.warn import say


class Keepers:
    """Those of torchrun's latest attempt on this host."""

    def __init__(self, hold: float) -> None:
        """`hold` is how many seconds the other ranks get when a keeper is killed."""
        self._hold = hold
        self._context: Any = None
        self._held_until: float | None = None
        wrap(SubprocessContext, "_poll")(self._poll)

    def _statuses(self) -> dict[int, int | None]:
        handlers = self._context.subprocess_handlers if self._context else {}
        return {rank: handler.proc.poll() for rank, handler in handlers.items()}

    def _have_ended(self) -> bool:
        return None not in self._statuses().values()

    def _one_ended_with(self, status: int) -> bool:
        """A keeper that only passes on its worker's status has written an error file first."""
        return any(
            found == status and not os.path.isfile(self._context.error_files[rank])
            for rank, found in self._statuses().items()
        )

    def were_preempted(self) -> bool:
        return bool(os.environ.get("RANKWATCH_STATE_DIR")) and self._one_ended_with(PREEMPTED)

    def _must_hold(self) -> bool:
        """A keeper that is killed cannot hold torchrun back itself."""
        if self._have_ended() or not self._one_ended_with(-signal.SIGKILL):
            self._held_until = None
            return False
        self._held_until = self._held_until or time.monotonic() + self._hold
        return time.monotonic() < self._held_until

    def _poll(self, real: Any, context: Any) -> Any:
        """``None`` tells torchrun that the job is still running."""
        if context is not self._context:
            self._context, self._held_until = context, None
        result = None if self.were_preempted() or self._must_hold() else real(context)
        if not self.were_preempted():
            return result
        # torchrun would restart a job that has saved and stopped.
        if self._have_ended():
            sys.exit(PREEMPTED)
        return None

    def outlive_the_store(self, limit: int) -> None:
        """Ends torchrun if its store's host has vanished and the keepers have gone.

        A wait in the store that times out then waits for the store to confirm that, for as long as
        TCP tries: a quarter of an hour.
        """
        asked_at: list[float] = []

        @wrap(DynamicRendezvousHandler, "num_nodes_waiting")
        def ask(real: Any, handler: Any) -> Any:
            asked_at.append(time.monotonic())
            try:
                return real(handler)
            finally:
                asked_at.clear()

        def watch() -> None:
            while True:
                time.sleep(1)
                if (
                    any(time.monotonic() > moment + limit for moment in asked_at)
                    and self._have_ended()
                ):
                    say(
                        f"torchrun's store has not answered for {limit} s, and all ranks have ended"
                    )
                    os._exit(1 if any(self._statuses().values()) else 0)

        threading.Thread(target=watch, name="rankwatch-store", daemon=True).start()
