"""Where a State begins: the last commit, the newest save, or the script's own values."""

import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._util.warn import say
from .compare import settings, stale
from .compare.review import CheckpointIsNewerError, Review, Setup
from .disk import restore
from .memory import from_memory


class Start:
    def __init__(
        self, values: dict[str, Any], worker_config: _native.WorkerConfig, slots: list[int]
    ) -> None:
        """Resumes into `values`."""
        self.rank, self._world_size = _place()
        #: Of the save that the job began from, if any.
        self.name = ""
        self._notes: dict[str, Any] = {"commits": 0}
        #: While it is in doubt whether this job trains, its commits keep the save's setup.
        self._doubt: tuple[stale.Guard, bytes] | None = None
        if worker_config.resume is not None:
            self.name = from_memory.load(slots[worker_config.resume], values, self._take_notes)
        elif worker_config.state_dir is not None:
            self._start_from(worker_config.state_dir, values, worker_config.resume_anyway)
        # A resume passes through torch's allocator, whose cache other libraries cannot use.
        if worker_config.resume is not None or self.name:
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

    def _start_from(self, folder: Path, values: dict[str, Any], anyway: bool) -> None:
        setup = Setup(values, self.rank, self._world_size)
        self._notes["setup"] = packed = setup.packed()
        if (choice := restore.choose(folder, self.rank, self._world_size)) is None:
            return
        self.name, reader = choice.origin, choice.reader
        review = Review(setup, reader.save, values, anyway)
        try:
            restore.load(reader, values, self.rank, self._world_size, review)
        except CheckpointIsNewerError:
            return
        review.finish()
        self._notes["commits"] = review.notes.get("commits", 0)
        if review.notes.get("uncounted") or "commits" not in review.notes:
            self._notes["uncounted"] = True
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
