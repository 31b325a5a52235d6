"""Which saves stay in the state folder, and which of them is the latest.

Another host's saver may be at work in the folder too, and this one may have been frozen for an hour
at any line. So it removes only what it has seen to be older than its own commit.
"""

import contextlib
import errno
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from . import drafts, lock, saves
from .lineage import Lineage

_LATEST = "latest"
_NEXT_LATEST = ".latest-next"
#: When there is no other room, a later commit's draft that has not grown for so long is dead.
_IDLE = 5.0
_MOST_RACES = 20
_Result = TypeVar("_Result")


class Retention:
    def __init__(self, folder: Path, lineage: Lineage, label: drafts.Label) -> None:
        self._folder, self._lineage, self.label = folder, lineage, label
        self._lock = lock.Watch(folder, lineage.job)

    def _usable(self) -> list[saves.Save]:
        return self._lineage.usable(saves.listed(self._folder))

    def _ours(self, usable: list[saves.Save]) -> list[Path]:
        """The saves that may be removed, oldest first. Copies and links are someone else's."""
        usable = [save for save in usable if not save.path.is_symlink()]
        named = [save for save in usable if save.written_as == save.path.name]
        if named:
            early = (named[-1].manifest or {})["beside"]
        else:
            # Early saves do not hold their name. Of equal ones, the original is listed last.
            early = [save.path.name for save in usable if self._lineage.began_from(save)][-1:]
        unnamed = [save for save in usable if not save.written_as and save.path.name in early]
        return [save.path for save in unnamed + named]

    def check(self) -> list[saves.Save]:
        """Raises unless this commit may follow all the saves that it returns."""
        self._lock.refuse_if_taken_over()
        found = saves.listed(self._folder)
        self._lineage.check(found)
        return found

    def next_save(self) -> dict[str, Any]:
        """What the next save's manifest says of its place in the folder."""
        # First, so that no name is passed over for a save that has not been checked.
        names = os.listdir(self._folder)
        found = self.check()
        ours = [path.name for path in self._ours(self._lineage.usable(found))]
        written = [save.written_as for save in found if save.written_as]
        number = max(map(saves.number, ours + written), default=0) + 1
        taken = {*names, *saves.marked(names), *self._lineage.damaged}
        while f"save-{number:08}" in taken:
            number += 1
        return {"folder": f"save-{number:08}", "beside": ours}

    def _older(self) -> list[Path]:
        return self._ours(self._lineage.usable(self.check()))

    def _sweep_earlier_drafts(self) -> bool:
        tag = self.label.tag
        return drafts.sweep(
            self._folder, lambda draft: draft.label.tag != tag and draft.label < self.label
        )

    def _sweep_idle_drafts(self) -> bool:
        """Such as that of a lost host, whose commit is later than the one that has outlived it."""
        sizes = {draft: draft.size() for draft in drafts.listed(self._folder)}
        own = {draft for draft in sizes if draft.label.tag == self.label.tag}
        if not any(sizes[draft] for draft in sizes.keys() - own):
            return False
        time.sleep(_IDLE)
        # A saver that lives and lacks room too has removed this one's draft by now.
        return own.issubset(drafts.listed(self._folder)) and drafts.sweep(
            self._folder, lambda draft: draft not in own and sizes.get(draft) == draft.size()
        )

    def make_room(self) -> None:
        """For a save as large as the last, so that the disk need not fill up first."""
        with contextlib.suppress(OSError):
            if not (older := self._older()):
                return
            needed = sum(file.stat().st_size for file in older.pop().glob("__*_0.distcp"))
            usage = shutil.disk_usage(self._folder)
            if usage.total and needed > usage.free and self._sweep_earlier_drafts():
                usage = shutil.disk_usage(self._folder)
            # A mount that knows no size reports zeros, and some are slow to report freed space.
            missing = needed - usage.free if usage.total else 0
            while missing > 0 and older:
                drafts.remove_save(older.pop(0))
                missing -= needed

    def _freeing(self) -> Iterator[bool]:
        """Each step that is true has removed something. The newest save never goes."""
        older = self._older()[:-1]
        yield self._sweep_earlier_drafts()
        for path in older:
            drafts.remove_save(path)
            yield True
        yield self._sweep_idle_drafts()

    def with_room(self, write: Callable[..., _Result], *arguments: Any) -> _Result:
        """Tries again while `write` finds the disk or a quota full, and something can go."""
        freeing = self._freeing()
        while True:
            try:
                return write(*arguments)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not any(freeing):
                    raise

    def tidy(self, name: str, keep: int | None) -> None:
        """The save `name` is whole, and nothing that fails here loses the latest commit."""
        with contextlib.suppress(OSError):
            self._remove_misplaced(name)
        self.link_latest()
        with contextlib.suppress(OSError):
            ours = self._ours(self._usable())
            if ours[-1:] == [self._folder / name]:
                for path in ours[:-keep] if keep else ():
                    drafts.remove_save(path)
            drafts.sweep(self._folder, lambda draft: draft.label.progress <= self.label.progress)

    def _remove_misplaced(self, name: str) -> None:
        """Where folders cannot be renamed, saves get their numbers as they begin.

        Two that are written at once can then stand in the wrong order. The last to end sees it.
        """
        usable = self._usable()
        ours, paths = self._ours(usable), [save.path for save in usable]
        if self._folder / name not in paths:
            return
        place = paths.index(self._folder / name)
        for save in usable[place + 1 :]:
            if save.path in ours and self._lineage.is_after(save):
                drafts.remove_save(save.path)
        if place and self._lineage.is_before(usable[place - 1]):
            drafts.remove_save(paths[place])

    def _newest(self) -> str | None:
        return next((save.path.name for save in reversed(self._usable())), None)

    def link_latest(self) -> None:
        link = self._folder / _LATEST
        with contextlib.suppress(OSError):
            if os.path.lexists(link) and not _names_a_save(link):
                return
            for _ in range(_MOST_RACES):
                newest = self._newest()
                if newest is None or (self._link(link, newest) and self._newest() == newest):
                    return

    def _link(self, link: Path, newest: str) -> bool:
        """False if another saver came in between.

        One that has looked at the folder before a later save, and has yet to rename its link,
        finds that link removed.
        """
        following = self._folder / f"{_NEXT_LATEST}-{secrets.token_hex(4)}"
        try:
            following.symlink_to(newest)
            for other in set(self._folder.glob(f"{_NEXT_LATEST}*")) - {following}:
                other.unlink(missing_ok=True)
            if self._newest() != newest:
                return False
            following.rename(link)
        except FileNotFoundError:
            return False
        except OSError:
            link.unlink(missing_ok=True)
            try:
                link.symlink_to(newest)
            except FileExistsError:
                return False
            except OSError:
                link.write_text(f"{newest}\n")
        finally:
            following.unlink(missing_ok=True)
        return True


def _names_a_save(link: Path) -> bool:
    """Where there are no links, `latest` is a file that holds the name."""
    if link.is_symlink():
        return bool(saves.NAME.fullmatch(os.readlink(link)))
    if not link.is_file() or link.stat().st_size > 64:
        return False
    return bool(saves.NAME.fullmatch(link.read_text(errors="replace").strip()))
