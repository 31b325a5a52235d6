"""Resumes from the newest whole save in the state folder."""

import contextlib
import hashlib
import os
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..._util import collector
from ..._util.warn import warn_once
from ..errors import MismatchError, StateError
from ..values import resume
from . import from_parts, saves, votes
from .records import Reader

_PROBE_SIZE = 64 << 20


class Choice(NamedTuple):
    reader: Reader
    #: The job's origin: the save's unique name, and then a line for each newer, damaged one.
    origin: str


def choose(folder: Path, rank: int, world_size: int) -> Choice | None:
    """The newest save that is whole, which is the same on all ranks. Nothing is loaded yet."""
    with _reading(folder):
        found = saves.listed(folder)
    if not found:
        votes.abstain()
        return None
    damage: list[str] = []
    passed_over: list[str] = []
    for save in reversed(found):
        name = saves.identity(save.manifest) if save.manifest else save.path.name
        # Without a store to vote through, each rank must check everything.
        share = (rank, world_size) if votes.are_possible() else (0, 1)
        try:
            with _reading(folder):
                reader = Reader(save.path)
                reader.check_rest(*share)
            finding = ""
        except saves.DamagedError as error:
            finding = error.finding
        if finding := votes.agree(name, finding):
            damage.append(finding)
            passed_over.append(save.path.name)
            continue
        for finding in damage:
            warn_once(
                f"{finding}. THE JOB GOES BACK to {save.path.name}, and redoes the work since. "
                "The damaged save is left as it is."
            )
        return Choice(reader, "\n".join([name, *passed_over]))
    others = " No older save is whole either." if len(damage) > 1 else ""
    raise StateError(f"{damage[0]}.{others} Put back a good copy, or move it away to start afresh.")


@collector.paused()
def load(
    reader: Reader, values: dict[str, Any], rank: int, world_size: int, review: resume.Review
) -> None:
    try:
        with _reading(reader.save.parent):
            unpacked = from_parts.Unpacked(reader, values, rank, world_size)
            reader.check_rest(rank, world_size)
            unpacked.load(review)
    except MismatchError as mismatch:
        raise StateError(
            f"the save {reader.save} does not fit this job: {mismatch}. Run the job as it was, or "
            "use another --state-dir."
        ) from mismatch.__cause__


def restore(
    folder: Path,
    values: dict[str, Any],
    rank: int,
    world_size: int,
    review: resume.Review = lambda *_: None,
) -> str:
    """Loads the chosen save into `values`, and returns the job's origin, or "" if there is none."""
    if (choice := choose(folder, rank, world_size)) is None:
        return ""
    load(choice.reader, values, rank, world_size, review)
    return choice.origin


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """An error of the file system may pass, so it is no reason to go back to an older save."""
    try:
        yield
    except OSError as error:
        raise StateError(
            f"the saves in {folder} cannot be read: {error}. Check the --state-dir."
        ) from error


def seconds_to_save(folder: Path, size: int) -> float:
    """How long `size` bytes take to be hashed and to reach the disk, judging by a short probe."""
    block = os.urandom(1 << 20)  # Zeros would flatter a file system that compresses.
    blocks = max(min(size, _PROBE_SIZE) // len(block), 1)
    nearest = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.is_dir()
    )
    with tempfile.TemporaryFile(dir=nearest) as file:
        began = time.monotonic()
        for _ in range(blocks):
            hashlib.sha256(block)
            zlib.crc32(block)
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
        return (time.monotonic() - began) * max(size / (blocks * len(block)), 1)
