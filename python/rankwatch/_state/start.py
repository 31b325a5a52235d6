"""Where a State begins: the last commit, the hosts' memory, a save, or the script's own values."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._util import collector
from .._util.warn import say
from .compare import settings, stale
from .compare.review import LAST_COMMIT, CheckpointIsNewerError, Review, Setup
from .disk import drafts, lineage, restore
from .handover import resume as handover
from .handover.local import Ticket
from .memory import from_memory
from .memory.contents import Contents


class Start:
    def __init__(
        self, values: dict[str, Any], worker_config: _native.WorkerConfig, last: Contents | None
    ) -> None:
        """Resumes into `values`. `last` is the last good commit in the keeper's memory."""
        self.rank, self._world_size = _place()
        #: The job's origin, which names what it began from, if anything.
        self.name = ""
        self._notes: dict[str, Any] = {"commits": 0}
        #: While it is in doubt whether this job trains, its commits keep the save's setup.
        self._doubt: tuple[stale.Guard, bytes] | None = None
        ticket, folder, anyway = Ticket.take(), worker_config.state_dir, worker_config.resume_anyway
        if last is not None and worker_config.checks_settings:
            self._start_edited(last, values, anyway)
        elif last is not None:
            self.name = from_memory.load(last, values, self._take_notes)
        elif ticket is not None:
            self._take_over(ticket, folder, values, anyway)
        elif folder is not None:
            if self.rank == 0:
                drafts.sweep_all(folder)
            self._start_from(folder, values, anyway)
        if "setup" not in self._notes:
            self._notes["setup"] = Setup(values, self.rank, self._world_size).packed()
        # A resume passes through torch's allocator, whose cache other libraries cannot use.
        if last is not None or self.name:
            torch.cuda.empty_cache()

    @property
    def commits(self) -> int | None:
        """How many the run has made, in all its jobs. None if an early save has lost count."""
        return None if self._notes.get("uncounted") else int(self._notes["commits"])

    def notes(self) -> dict[str, Any]:
        """What the next commit keeps besides the values."""
        if self._doubt is not None and self._doubt[0].sees_training():
            self._notes["setup"], self._doubt = self._doubt[1], None
        self._notes["commits"] += 1
        return dict(self._notes)

    def _take_notes(self, saved: dict[str, Any], context: dict[str, Any]) -> None:
        self._notes |= context["notes"]

    def _count_start(self, before: dict[str, Any], by: int = 1) -> None:
        self._notes["starts"] = lineage.Progress.of(before).starts + by

    def _start_edited(self, last: Contents, values: dict[str, Any], anyway: bool) -> None:
        """After `rankwatch restart`, the script is compared with the last commit as with a save."""
        setup = Setup(values, self.rank, self._world_size)
        packed, review = setup.packed(), Review(setup, LAST_COMMIT, values, anyway)
        self.name = last.origin
        with contextlib.suppress(CheckpointIsNewerError):
            from_memory.load(last, values, review)
            review.finish()
            if self.rank == 0 and (overridden := _overridden(setup, values)):
                say(f"resuming from {LAST_COMMIT}{overridden}")
        self._notes |= {**review.notes, "setup": packed}

    @collector.paused()
    def _take_over(
        self, ticket: Ticket, folder: Path | None, values: dict[str, Any], anyway: bool
    ) -> None:
        """The hosts have regrouped."""
        fetched = handover.fetch(ticket, values, self.rank, self._world_size, folder)
        if fetched is None:
            if folder is not None:
                self._start_from(folder, values, anyway)
                # A cut-off host may yet save, and each regrouping has added one to its starts.
                self._count_start(self._notes, by=ticket.regroupings)
                if ticket.commit is not None:
                    self.name = lineage.after_handover(self.name, ticket.commit.job, "")
            return
        self.name = fetched.origin
        if fetched.is_resized:
            setup = Setup(values, self.rank, self._world_size)
            self._notes["setup"] = setup.packed()
            review = Review(setup, handover.NAME, values, anyway)
            if not self._load(fetched.load, review):
                return
        else:
            fetched.load(self._take_notes)
            self._count_start(self._notes)
        if self.rank == 0:
            say(f"resuming from the hosts' memory, {self._commit_count()}")

    def _load(self, load: Callable[[Review], None], review: Review) -> bool:
        """False if the script's own checkpoint has won."""
        try:
            load(review)
        except CheckpointIsNewerError:
            return False
        finally:
            self._count_start(review.notes)
        review.finish()
        self._notes["commits"] = review.notes.get("commits", 0)
        if review.notes.get("uncounted") or "commits" not in review.notes:
            self._notes["uncounted"] = True
        return True

    def _start_from(self, folder: Path, values: dict[str, Any], anyway: bool) -> None:
        setup = Setup(values, self.rank, self._world_size)
        self._notes["setup"] = packed = setup.packed()
        if (choice := restore.choose(folder, self.rank, self._world_size)) is None:
            return
        self.name, reader = choice.origin, choice.reader
        review = Review(setup, reader.save, values, anyway)
        load = functools.partial(restore.load, reader, values, self.rank, self._world_size)
        if not self._load(load, review):
            return
        if review.ignored:
            self._doubt = stale.Guard(reader.save, review.ignored, setup.tensors), packed
            self._notes["setup"] = review.notes["setup"]
        if self.rank == 0:
            age = _age(time.time() - reader.manifest["time"])
            say(
                f"resuming from the save in {folder}: {reader.save.name}, {age} old, "
                f"{self._commit_count()}{_overridden(setup, values)}"
            )

    def _commit_count(self) -> str:
        """Early saves have no count, so the runs that go on from them know only a part of it."""
        count = self._notes["commits"]
        if self._notes.get("uncounted"):
            return f"after more than {count} commits" if count else "with no count of its commits"
        return f"after {count} commit{'s' * (count != 1)}"


def _overridden(setup: Setup, values: dict[str, Any]) -> str:
    given, resumed = setup.facts["plain"], dict(settings.plain_values(values))
    texts = [
        f"{name} from {settings.show(name, before)} to {settings.show(name, after)}"
        for name, before, after in settings.changes(given, resumed)
    ]
    return f". It sets {', '.join(texts)}." if texts else ""


def _age(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _place() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
