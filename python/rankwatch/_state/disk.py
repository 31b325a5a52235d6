"""Resumes from the newest save in the state folder."""

import hashlib
import os
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

from . import from_disk, resume, saves
from .errors import Misfit, StateError
from .records import Reader

_PROBE_SIZE = 64 << 20


def restore(
    folder: Path,
    values: dict[str, Any],
    rank: int,
    world_size: int,
    review: resume.Review = lambda *_: None,
) -> str:
    """Loads the save into `values`, and returns its unique name, or "" if there is none."""
    try:
        if not (found := saves.listed(folder)):
            return ""
        reader = Reader(found[-1])
        from_disk.load(reader, values, rank, world_size, review)
    except OSError as error:
        raise StateError(
            f"the saves in {folder} cannot be read: {error}. Check the --state-dir."
        ) from error
    except Misfit as misfit:
        raise StateError(
            f"the save {found[-1]} does not fit this job: {misfit}. Run the job as it was, or use "
            "another --state-dir."
        ) from misfit.__cause__
    return saves.identity(reader.manifest)


def seconds_to_save(folder: Path, size: int) -> float:
    """How long `size` bytes take to be hashed and to reach the disk, judging by a short probe."""
    block = os.urandom(1 << 20)  # Zeros would flatter a file system that compresses.
    blocks = max(min(size, _PROBE_SIZE) // len(block), 1)
    nearest = next(it for it in (folder.absolute(), *folder.absolute().parents) if it.is_dir())
    with tempfile.TemporaryFile(dir=nearest) as file:
        began = time.monotonic()
        for _ in range(blocks):
            hashlib.sha256(block)
            zlib.crc32(block)
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
        return (time.monotonic() - began) * max(size / (blocks * len(block)), 1)
