"""Where a commit comes from, and whether it may follow the saves in a folder.

A job's *origin* is the same text on all its ranks. Its first line names the save that the job
resumed from. Each further line names a newer save that was damaged, or a commit that the job took
over when its hosts regrouped.
"""

from typing import Any, NamedTuple

from ..errors import StateError
from . import saves

_TAKEN_OVER = "memory "


class Progress(NamedTuple):
    """How far a run has come, over all its jobs."""

    #: How often a new job has resumed it, from a save or from other hosts' memory.
    starts: int
    #: 0 if that is unknown.
    commits: int

    @staticmethod
    def of(record: dict[str, Any] | None) -> "Progress":
        """From a manifest, or from a commit's notes."""
        return Progress(*((record or {}).get(field, 0) for field in Progress._fields))


class SupersededError(Exception):
    """The folder has this commit or a later one of the same run, so nothing is lost."""

    def __init__(self, text: str, is_news: bool) -> None:
        super().__init__(text)
        #: The two sides of a partition save alike, and that is not worth a line.
        self.is_news = is_news


def after_handover(origin: str, job: str, commit: str) -> str:
    """The origin of a job that takes over this commit of `job`, which had `origin`."""
    return f"{origin}\n{_TAKEN_OVER}{job}/{commit}"


class Lineage:
    def __init__(self, job: str, origin: str, notes: dict[str, Any]) -> None:
        self.job, self.progress = job, Progress.of(notes)
        self._resumed, *lines = origin.split("\n")
        self.damaged = [line for line in lines if not line.startswith(_TAKEN_OVER)]
        taken = [line.removeprefix(_TAKEN_OVER) for line in lines if line not in self.damaged]
        self._groupings = {job, *map(_job_of, taken)}

    def usable(self, found: list[saves.Save]) -> list[saves.Save]:
        return [save for save in found if save.manifest and save.path.name not in self.damaged]

    def began_from(self, save: saves.Save) -> bool:
        return save.manifest is not None and saves.identity(save.manifest) == self._resumed

    def _is_kin(self, save: saves.Save) -> bool:
        """A cut-off host of the job that this one resumed from may have saved since."""
        job, is_counted = (save.manifest or {})["job"], Progress.of(save.manifest).commits
        return job in self._groupings or bool(is_counted and job == _job_of(self._resumed))

    def _is_comparable(self, save: saves.Save) -> bool:
        """Counts start afresh where the script's own checkpoint has won over the save."""
        are_counted = self.progress.commits and Progress.of(save.manifest).commits
        return bool(are_counted) and self._is_kin(save) and not self.began_from(save)

    def is_before(self, save: saves.Save) -> bool:
        theirs = Progress.of(save.manifest)
        is_later = theirs.starts > self.progress.starts or theirs.commits > self.progress.commits
        return is_later and self._is_comparable(save)

    def is_after(self, save: saves.Save) -> bool:
        is_other = Progress.of(save.manifest) != self.progress
        return is_other and self._is_comparable(save) and not self.is_before(save)

    def check(self, found: list[saves.Save]) -> None:
        """Raises unless this commit may become the latest of these saves."""
        for save in self.usable(found)[-1:]:
            if self.began_from(save):
                return
            theirs = Progress.of(save.manifest)
            if not self._is_kin(save) or theirs.starts > self.progress.starts:
                raise StateError(
                    f"{save.path} was written by job {(save.manifest or {})['job']}, and this job "
                    "did not resume from it, so it is left alone. Unless that job has taken this "
                    "one's place, give each its own --state-dir."
                )
            if self._is_comparable(save) and not self.is_after(save):
                raise SupersededError(
                    f"commit {self.progress.commits} is not saved, since {save.path} holds commit "
                    f"{theirs.commits} of the same run",
                    is_news=theirs.starts != self.progress.starts,
                )

    def is_outdated(self, found: list[saves.Save]) -> bool:
        """Whether a job had better resume from these saves than from this commit."""
        try:
            self.check(found)
        except SupersededError:
            return self.is_before(self.usable(found)[-1])
        except StateError:
            return True
        return False


def _job_of(identity: str) -> str:
    return identity.partition("/")[0]
