"""Makes a save appear and disappear in one step, whenever its process is killed.

That step is the rename of a folder. Bucket mounts have none, so there a save is written and removed
under its own name, while a marker beside it says that it does not count without its manifest.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from . import saves
from .lineage import Progress

DIGESTS = "digests.json"
#: Begins the name of the folder in which agents settle who writes which rank.
CLAIMS = ".claims-"
_PROBE = "probe"
_TRASH = re.compile(r"\.trash-[0-9a-f]{8}")
_OUR_FILE = re.compile(
    r"rankwatch\.json|\.metadata|digests\.json|rank-\d+\.json|__\d+_[01]\.distcp"
)
_NO_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


class Label(NamedTuple):
    """What a draft's name says. Of two labels, the greater is of the later commit."""

    progress: Progress
    #: How the other ranks find the draft.
    tag: str

    @property
    def name(self) -> str:
        return f".draft-{self.tag}-{self.progress.starts}-{self.progress.commits}"

    def with_new_tag(self) -> "Label":
        return Label(self.progress, secrets.token_hex(8))


class Draft(NamedTuple):
    label: Label
    #: Where the files go.
    path: Path
    #: Only if `path` is the save's own name already.
    marker: Path | None = None

    def publish(self, name: str) -> None:
        """The manifest has been written. Raises `FileExistsError` if another save has the name."""
        folder = self.path.parent
        _sync_folder(self.path)
        if self.marker is not None:
            with contextlib.suppress(OSError):
                self.marker.unlink()
        elif not _renames(self.path, folder / name):
            self._move_files(folder / name)
        _sync_folder(folder)

    def _move_files(self, save: Path) -> None:
        """Some mounts rename only folders with few files."""
        names = sorted(os.listdir(self.path), key=lambda name: name == saves.MANIFEST)
        target = _begin_in_place(save, self.label.with_new_tag())
        try:
            for name in names:
                if not _renames(self.path / name, save / name):
                    with (self.path / name).open("rb") as source, durable(save / name) as copy:
                        shutil.copyfileobj(source, copy)
        except OSError:
            target.discard()
            raise
        target.publish(save.name)
        self.discard()

    def size(self) -> int:
        """Of its records so far."""
        with contextlib.suppress(OSError):
            return sum(file.stat().st_size for file in self.path.glob("*.distcp"))
        return 0

    def discard(self) -> None:
        if self.marker is None:
            _remove_hidden(self.path)
            return
        with contextlib.suppress(OSError):
            if self.marker.exists():
                if saves.look_at(self.path).manifest is None:
                    _remove_our_files(self.path)
                    # Without the marker, what a rank has written since would be a damaged save.
                    if any(_OUR_FILE.fullmatch(file.name) for file in self.path.glob("*")):
                        return
                self.marker.unlink()


def begin(folder: Path, label: Label, name: str) -> Draft:
    """A draft for the save `name`. Raises `FileExistsError` if that is needed now, and is taken."""
    trial, draft = folder / label.with_new_tag().name, folder / label.name
    try:
        trial.mkdir()
        # A mount may rename an empty folder and no other.
        (trial / _PROBE).write_bytes(b"")
        if _renames(trial, draft):
            (draft / _PROBE).unlink()
            return Draft(label, draft)
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    return _begin_in_place(folder / name, label)


def _begin_in_place(save: Path, label: Label) -> Draft:
    """On a bucket, two hosts can both make one folder. But one sees the other's marker."""
    marker = _mark(save, label)
    try:
        names = os.listdir(save.parent)
        if save.name in names or saves.marked(names).count(save.name) > 1:
            raise FileExistsError(errno.EEXIST, f"another save is named {save.name}")
        save.mkdir()
    except OSError:
        marker.unlink(missing_ok=True)
        raise
    return Draft(label, save, marker)


def listed(folder: Path) -> list[Draft]:
    found = []
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder):
            if parsed := saves.MARKER.fullmatch(name):
                found.append(Draft(_label(parsed), folder / parsed["save"], folder / name))
            elif parsed := saves.DRAFT.fullmatch(name):
                found.append(Draft(_label(parsed), folder / name))
    return found


def _label(name: re.Match[str]) -> Label:
    return Label(Progress(int(name["starts"] or 0), int(name["commits"] or 0)), name["tag"])


def find(folder: Path, tag: str) -> Draft | None:
    """A marker is not enough: its writer may be about to see that the name is another save's."""
    found = listed(folder)
    for draft in found:
        if draft.label.tag == tag and draft.path.is_dir():
            is_alone = sum(other.path == draft.path for other in found) == 1
            if is_alone and not (draft.marker and saves.MANIFEST in os.listdir(draft.path)):
                return draft
    return None


def sweep(folder: Path, is_unwanted: Callable[[Draft], bool]) -> bool:
    """Removes what killed savers have left, and says whether there was anything."""
    unwanted = list(filter(is_unwanted, listed(folder)))
    for draft in unwanted:
        draft.discard()
    trash = [path for path in folder.glob(".trash-*") if _TRASH.fullmatch(path.name)]
    for path in trash:
        _remove_hidden(path)
    return bool(unwanted or trash)


def sweep_all(folder: Path) -> None:
    """For a job that has just taken the lock. No earlier job's draft can become a save after it."""
    with contextlib.suppress(OSError):
        sweep(folder, lambda _: True)
        for claims in list(folder.glob(CLAIMS + "[0-9a-f]" * 16)):
            _remove_hidden(claims)


def remove_save(save: Path) -> None:
    """Whatever someone else has put into its folder stays there."""
    with contextlib.suppress(OSError):
        trash = _trash(save.parent)
        if all(map(_OUR_FILE.fullmatch, os.listdir(save))) and _renames(save, trash):
            shutil.rmtree(trash, ignore_errors=True)
            return
        marker = None
        with contextlib.suppress(OSError):  # A full disk may have no room even for a name.
            marker = _mark(save, Label(Progress(0, 0), secrets.token_hex(8)))
        (save / saves.MANIFEST).unlink()
        _remove_our_files(save)
        if marker is not None:
            marker.unlink()


def _remove_our_files(save: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        for name in filter(_OUR_FILE.fullmatch, os.listdir(save)):
            (save / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        save.rmdir()


def _remove_hidden(path: Path) -> None:
    """Renames first, so that a rank that still writes there cannot keep the folder alive."""
    trash = _trash(path.parent)
    shutil.rmtree(trash if _renames(path, trash) else path, ignore_errors=True)


def _mark(save: Path, label: Label) -> Path:
    marker = save.with_name(f"{label.name}.{save.name}")
    marker.write_bytes(b"")
    _sync_folder(save.parent)
    return marker


def _trash(folder: Path) -> Path:
    return folder / f".trash-{secrets.token_hex(4)}"


def _renames(old: Path, new: Path) -> bool:
    """Mounts refuse with many different errors. A real one comes again on the other way."""
    try:
        old.rename(new)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    # Not every mount can overwrite.
    path.unlink(missing_ok=True)
    with path.open("wb") as file:
        yield file
        file.flush()
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _NO_SYNC:
                raise


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some network file systems refuse.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
