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
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from . import saves

DIGESTS = "digests.json"
_PROBE = "probe"
_HIDDEN = re.compile(r"\.draft-[0-9a-f]{16}|\.trash-[0-9a-f]{8}")
_OUR_FILE = re.compile(r"rankwatch\.json|\.metadata|digests\.json|rank-\d+\.json|__\d+_0\.distcp")
_NO_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


class Draft(NamedTuple):
    #: Where the files go.
    path: Path
    #: Only if `path` is the save's own name already.
    marker: Path | None = None

    def publish(self, name: str) -> None:
        """The manifest has been written."""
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
        target = _begin_in_place(save, secrets.token_hex(8))
        try:
            for name in sorted(os.listdir(self.path), key=lambda name: name == saves.MANIFEST):
                if not _renames(self.path / name, save / name):
                    with (self.path / name).open("rb") as source, durable(save / name) as copy:
                        shutil.copyfileobj(source, copy)
        except OSError:
            target.discard()
            raise
        target.publish(save.name)
        self.discard()

    def discard(self) -> None:
        if self.marker is None:
            _remove_hidden(self.path)
            return
        with contextlib.suppress(OSError):
            if self.marker.exists():
                if saves.look_at(self.path).manifest is None:
                    _remove_our_files(self.path)
                self.marker.unlink()


def begin(folder: Path, tag: str, name: str) -> Draft:
    """A draft for the save `name`. `tag` is how the other ranks find it."""
    trial, draft = _trash(folder), folder / f".draft-{tag}"
    try:
        trial.mkdir()
        # A mount may rename an empty folder and no other.
        (trial / _PROBE).write_bytes(b"")
        if _renames(trial, draft):
            (draft / _PROBE).unlink()
            return Draft(draft)
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    return _begin_in_place(folder / name, tag)


def _begin_in_place(save: Path, tag: str) -> Draft:
    marker = _mark(save, tag)
    try:
        save.mkdir()
    except OSError:
        marker.unlink()
        raise
    return Draft(save, marker)


def find(folder: Path, tag: str) -> Draft | None:
    with contextlib.suppress(FileNotFoundError):
        names = os.listdir(folder)
        for name in names:
            if name == f".draft-{tag}":
                return Draft(folder / name)
            marked = saves.MARKER.fullmatch(name)
            if marked and name.startswith(f".draft-{tag}.") and marked[1] in names:
                return Draft(folder / marked[1], folder / name)
    return None


def sweep(folder: Path) -> None:
    """Removes what killed savers have left."""
    for name in os.listdir(folder):
        if _HIDDEN.fullmatch(name):
            _remove_hidden(folder / name)
        elif marked := saves.MARKER.fullmatch(name):
            Draft(folder / marked[1], folder / name).discard()


def remove_save(save: Path) -> None:
    """Whatever someone else has put into its folder stays there."""
    with contextlib.suppress(OSError):
        trash = _trash(save.parent)
        if all(map(_OUR_FILE.fullmatch, os.listdir(save))) and _renames(save, trash):
            shutil.rmtree(trash, ignore_errors=True)
            return
        marker = None
        with contextlib.suppress(OSError):  # A full disk may have no room even for a name.
            marker = _mark(save, secrets.token_hex(8))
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


def _mark(save: Path, tag: str) -> Path:
    marker = save.with_name(f".draft-{tag}.{save.name}")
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
