"""Lets saves share the file of a rank's frozen weights, through a hard link."""

import contextlib
import os
from pathlib import Path

from . import saves
from .records import Reader


def link_from_last_save(
    folder: Path, rank: int, digests: list[str], target: Path
) -> dict[str, list[int]] | None:
    """The records in `target`, or None if it is yet to be written.

    The file is read first, so that damage to it is not passed on to a new save.
    """
    with contextlib.suppress(OSError, saves.DamagedError):
        whole = [save for save in saves.listed(folder) if save.manifest]
        reader = Reader(whole[-1].path) if whole else None
        if reader and rank < reader.world_size:
            records: dict[str, list[int]] = reader.part(rank).get("frozen", {})
            if list(records) == digests:
                os.link(reader.save / target.name, target)
                reader.check_frozen(rank)
                return records
    return None
