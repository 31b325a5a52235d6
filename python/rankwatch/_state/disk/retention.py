"""Which saves stay in the state folder, and which of them is the latest."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..errors import StateError
from . import drafts, saves

_LATEST = "latest"
_NEXT_LATEST = ".latest-next"
_Result = TypeVar("_Result")


class Retention:
    def __init__(self, folder: Path, job: str, origin: str) -> None:
        self._folder, self._job = folder, job
        #: The save that the job resumed from, and the names of newer ones that were damaged.
        self._resumed, *self._damaged = origin.split("\n")

    def _usable(self) -> list[saves.Save]:
        found = saves.listed(self._folder)
        return [save for save in found if save.manifest and save.path.name not in self._damaged]

    def _ours(self) -> list[Path]:
        """The saves that may be removed, oldest first. Copies and links are someone else's."""
        usable = [save for save in self._usable() if not save.path.is_symlink()]
        named = [save for save in usable if save.written_as == save.path.name]
        if named:
            early = (named[-1].manifest or {})["beside"]
        else:
            # Early saves do not hold their name. Of equal ones, the original is listed last.
            early = [save.path.name for save in usable if _identity(save) == self._resumed][-1:]
        unnamed = [save for save in usable if not save.written_as and save.path.name in early]
        return [save.path for save in unnamed + named]

    def refuse_strangers(self) -> None:
        for save in self._usable()[-1:]:
            job = (save.manifest or {})["job"]
            if job != self._job and _identity(save) != self._resumed:
                raise StateError(
                    f"{save.path} was written by job {job}, and this job did not resume from it, "
                    "so it is left alone. Give each job its own --state-dir."
                )

    def next_save(self) -> dict[str, Any]:
        """What the next save's manifest says of its place in the folder."""
        self.refuse_strangers()
        ours = [path.name for path in self._ours()]
        written = [save.written_as for save in saves.listed(self._folder) if save.written_as]
        number = max(map(saves.number, ours + written), default=0) + 1
        taken = {*os.listdir(self._folder), *self._damaged}
        while f"save-{number:08}" in taken:
            number += 1
        return {"folder": f"save-{number:08}", "beside": ours}

    def make_room(self) -> None:
        """For a save as large as the last, so that the disk need not fill up first."""
        with contextlib.suppress(OSError):
            if not (older := self._ours()):
                return
            needed = sum(file.stat().st_size for file in older.pop().glob("__*_0.distcp"))
            usage = shutil.disk_usage(self._folder)
            # A mount that knows no size reports zeros, and some are slow to report freed space.
            missing = needed - usage.free if usage.total else 0
            while missing > 0 and older:
                drafts.remove_save(older.pop(0))
                missing -= needed

    def with_room(self, write: Callable[..., _Result], *arguments: Any) -> _Result:
        """While `write` finds the disk or a quota full, older saves go. The newest never does."""
        older = None
        while True:
            try:
                return write(*arguments)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                older = self._ours()[:-1] if older is None else older
                if not older:
                    raise
                drafts.remove_save(older.pop(0))

    def tidy(self, newest: str, keep: int | None) -> None:
        """The save `newest` is whole, and nothing that fails here makes it less so."""
        with contextlib.suppress(OSError):
            self._link(newest)
        with contextlib.suppress(OSError):
            for path in self._ours()[:-keep] if keep else ():
                drafts.remove_save(path)

    def _link(self, newest: str) -> None:
        link, following = self._folder / _LATEST, self._folder / _NEXT_LATEST
        if os.path.lexists(link) and not _names_a_save(link):
            return
        try:
            following.unlink(missing_ok=True)
            following.symlink_to(newest)
            following.rename(link)
        except OSError:
            following.unlink(missing_ok=True)
            link.unlink(missing_ok=True)
            try:
                link.symlink_to(newest)
            except OSError:
                link.write_text(f"{newest}\n")


def _identity(save: saves.Save) -> str:
    return saves.identity(save.manifest) if save.manifest else ""


def _names_a_save(link: Path) -> bool:
    """Where there are no links, `latest` is a file that holds the name."""
    if link.is_symlink():
        return bool(saves.NAME.fullmatch(os.readlink(link)))
    if not link.is_file() or link.stat().st_size > 64:
        return False
    return bool(saves.NAME.fullmatch(link.read_text(errors="replace").strip()))
