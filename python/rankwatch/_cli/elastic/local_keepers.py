"""This host's keepers: what they have said, and the orders that they get."""

import os
import signal
import time
from typing import Any

from ..._runtime import import_notes
from .grouping import Progress
from .line import SPARE, Keeper, Line

#: How long keepers get to leave by themselves, before torchrun signals them.
_LEAVING = 15.0


class LocalKeepers:
    def __init__(self, line: Line, context: Any) -> None:
        """`context` is torchrun's, which has started the keepers."""
        self._line, self._context = line, context
        self._handlers = context.subprocess_handlers

    @property
    def keepers(self) -> dict[int, Keeper]:
        """Those that are on the line, by local rank."""
        known = self._line.keepers
        return {rank: known[pid] for rank, pid in self._context.pids().items() if pid in known}

    def hear(self, timeout: float) -> bool:
        return self._line.hear(list(self._context.pids().values()), timeout)

    def tell(self, message: Any) -> None:
        for pid in self._context.pids().values():
            self._line.tell(pid, message)

    def living(self) -> list[int]:
        return [rank for rank, handler in self._handlers.items() if handler.proc.poll() is None]

    def killed(self) -> list[int]:
        """A keeper that only passes on its worker's SIGKILL has written an error file first."""
        return [
            rank
            for rank, handler in self._handlers.items()
            if handler.proc.poll() == -signal.SIGKILL
            and not os.path.isfile(self._context.error_files[rank])
        ]

    def requests(self) -> dict[int, dict[str, Any]]:
        return {rank: keeper.request for rank, keeper in self.keepers.items() if keeper.request}

    def has(self, fact: str) -> bool:
        return any(keeper.status.get(fact) for keeper in self.keepers.values())

    def progress(self) -> Progress | None:
        statuses = [keeper.status for keeper in self.keepers.values() if keeper.status]
        if not statuses:
            return None
        last = max(statuses, key=lambda status: (status["attempt"], status["has_state"]))
        return Progress(last["job"], last["attempt"], last["restarts_used"])

    def imports(self) -> list[str]:
        """The names of the slow imports that the first rank has made. Its variables stay here."""
        keeper = self.keepers.get(0)
        if keeper is None or keeper.notes is None:
            return []
        notes, keeper.notes_read = import_notes.read(keeper.notes, keeper.notes_read)
        keeper.imports += [note.module for note in notes]
        return list(keeper.imports)

    def import_ahead(self, modules: list[str], script_folder: str) -> bool:
        """Has a spare's fork servers make these imports. Says whether they are done."""
        for rank, keeper in self.keepers.items():
            new = [module for module in modules if module not in keeper.imports]
            if new and keeper.notes is not None:
                import_notes.write_ahead(keeper.notes, new, script_folder)
                keeper.imports += new
                keeper.importing += 1
                self._line.tell(self._context.pids()[rank], "import")
        done = [keeper.imports and not keeper.importing for keeper in self.keepers.values()]
        return len(done) == len(self._handlers) and all(done)

    def kill(self, ranks: list[int]) -> None:
        """Each has a process group of its own, with its worker."""
        processes = [self._handlers[rank].proc for rank in ranks]
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
        deadline = time.monotonic() + _LEAVING
        while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
            self.hear(0.01)

    def seat(self, variables: dict[int, dict[str, str | None]], progress: Progress) -> None:
        """Each keeper starts afresh with its variables. One that has died is replaced."""
        living = self.living()
        for rank, handler in self._handlers.items():
            if rank not in living:
                environment = {**os.environ, **self._context.envs[rank], SPARE: "1"}
                handler.proc = handler._popen(handler.proc.args, environment)
            seat = {"variables": variables[rank], "progress": vars(progress)}
            self._line.tell(handler.proc.pid, {"seat": seat})

    def dismiss(self) -> None:
        """They end their workers and save nothing."""
        self.tell("leave")
        deadline = time.monotonic() + _LEAVING
        while self.living() and time.monotonic() < deadline:
            self.hear(0.01)
