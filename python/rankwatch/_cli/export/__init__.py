"""``rankwatch export``: one value of a save, in a file that is read without rankwatch."""

import signal
import sys
from pathlib import Path
from typing import Any

from ..._state.disk import saves
from ..._state.disk.records import Reader
from ..._state.errors import StateError
from ..._util.warn import fail, say
from . import files, gather


def run(folder: str, keyword: str, file: str) -> None:
    # An exit unwinds, which removes a half-written file.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        save = export(Path(folder), keyword, Path(file))
    except StateError as error:
        fail(str(error))
    say(f"wrote {keyword} of {save} to {file}")


def export(folder: Path, keyword: str, file: Path) -> Path:
    """Returns the save that it has read."""
    files.check(file)
    try:
        save, value = _read_newest(_candidates(folder), keyword)
    except OSError as error:
        raise StateError(f"the saves in {folder} cannot be read: {error}") from error
    files.write(value, keyword, file)
    return save


def _candidates(folder: Path) -> list[saves.Save]:
    """Newest first."""
    if folder.name == "latest" and folder.is_file():  # Where the file system has no links.
        folder = folder.parent / folder.read_text(errors="replace").strip()
    if not folder.is_dir():
        raise StateError(f"there is no folder {folder}. Name a job's --state-dir, or a save in it.")
    is_save = any((folder / name).exists() for name in (saves.MANIFEST, saves.METADATA))
    if is_save or saves.NAME.fullmatch(folder.name):
        # A running job may move `latest` on at any time.
        return [saves.look_at(folder.resolve())]
    if not (found := saves.listed(folder)):
        raise StateError(
            f"there is no save in {folder}. Name a job's --state-dir, or a save in it."
        )
    return found[::-1]


def _read_newest(candidates: list[saves.Save], keyword: str) -> tuple[Path, Any]:
    damage: list[str] = []
    for save in candidates:
        try:
            reader = Reader(save.path)
            value, warnings = gather.read(reader, keyword)
            # A job would not resume from a save that is damaged elsewhere, either.
            reader.check_rest(0, 1)
        except (saves.DamagedError, OSError) as error:
            if not (save.path / saves.MANIFEST if save.manifest else save.path).exists():
                raise StateError(
                    f"the save {save.path} was removed while it was being read. Try again. If the "
                    "job saves faster than this reads, raise its --keep-saves."
                ) from error
            if isinstance(error, OSError):
                raise
            damage.append(error.finding)
            continue
        for text in [
            f"{found}. The older {save.path.name} is used." for found in damage
        ] + warnings:
            say(f"warning: {text}")
        return save.path, value
    others = " No older save is whole either." if len(damage) > 1 else ""
    raise StateError(f"{damage[0]}.{others} Put back a good copy, or name another save.")
