"""The saves in a state folder, and the manifest that vouches for each."""

import json
import os
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import StateError

FORMAT = 3
MANIFEST = "rankwatch.json"
METADATA = ".metadata"
NAME = re.compile(r"save-[0-9]{8,}")
#: A draft's name has its tag, and how far its run has come.
DRAFT = re.compile(r"\.draft-(?P<tag>[0-9a-f]{16})(-(?P<starts>[0-9]+)-(?P<commits>[0-9]+))?")
#: Where folders cannot be renamed, a file of this name stands beside a save that is not whole.
MARKER = re.compile(rf"{DRAFT.pattern}\.(?P<save>{NAME.pattern})")


class DamagedError(StateError):
    """The bytes are not those that were written, so an older save may serve."""

    def __init__(self, save: Path, what: str) -> None:
        self.finding = f"the save {save} is damaged: {what}"
        super().__init__(f"{self.finding}. Put back a good copy, or move it away to start afresh.")


class Save(NamedTuple):
    path: Path
    #: None if it is damaged.
    manifest: dict[str, Any] | None

    @property
    def written_as(self) -> str | None:
        """The name that rankwatch gave it, which a copy no longer has. Early saves do not say."""
        return self.manifest.get("folder") if self.manifest else None


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def frozen_file(rank: int) -> str:
    return f"__{rank}_1.distcp"


def part_file(rank: int) -> str:
    return f"rank-{rank}.json"


def listed(folder: Path) -> list[Save]:
    """The saves, oldest first. A copy comes just before its original, whatever it is called."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    if METADATA in names:
        raise StateError(
            f"{folder} is itself a checkpoint. Give --state-dir a folder of its own, or the folder "
            "above a save-NNNNNNNN."
        )
    unfinished = set(marked(names))
    found = (look_at(folder / name) for name in names if NAME.fullmatch(name))
    whole = (save for save in found if save.manifest or save.path.name not in unfinished)
    return sorted(whole, key=_order)


def marked(names: list[str]) -> list[str]:
    """The save beside each marker among these files."""
    return [found["save"] for found in map(MARKER.fullmatch, names) if found]


def look_at(path: Path) -> Save:
    try:
        return Save(path, read_manifest(path))
    except DamagedError:
        return Save(path, None)


def _order(save: Save) -> tuple[float, ...]:
    name = save.path.name
    if save.manifest and not save.written_as:
        return 0, save.manifest["time"], -number(name)
    written_as = save.written_as or name
    return 1, number(written_as), written_as == name, number(name)


def number(name: str) -> int:
    return int(name.removeprefix("save-"))


def sign(manifest: dict[str, Any]) -> bytes:
    return json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=1).encode()


def read_manifest(save: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((save / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(save, f"it has no {MANIFEST}, and may not be rankwatch's") from None
    except ValueError:
        raise DamagedError(save, f"{MANIFEST} is not JSON") from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise DamagedError(save, f"{MANIFEST} names no format")
    if manifest["format"] > FORMAT:
        raise StateError(
            f"the save {save} has format {manifest['format']}, and this rankwatch reads format "
            f"{FORMAT}. Upgrade rankwatch, or use another --state-dir."
        )
    if manifest.pop("crc32", None) != _checksum(manifest):
        raise DamagedError(save, f"{MANIFEST} fails its checksum")
    return manifest


def identity(manifest: dict[str, Any]) -> str:
    return f"{manifest['job']}/{manifest['name']}"


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
