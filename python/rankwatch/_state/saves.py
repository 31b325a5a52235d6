"""The state folder: its saves, their drafts, and the manifest that vouches for each."""

import contextlib
import json
import os
import re
import secrets
import shutil
import zlib
from pathlib import Path
from typing import Any

from .errors import StateError

FORMAT = 1
MANIFEST = "rankwatch.json"
METADATA = ".metadata"
DRAFT = ".draft-"
_TRASH = ".trash-"


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def part_file(rank: int) -> str:
    return f"rank-{rank}.json"


def listed(folder: Path) -> list[Path]:
    """The saves, oldest first."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    if METADATA in names:
        raise StateError(
            f"{folder} is itself a checkpoint. Give --state-dir a folder of its own, or the folder "
            "above a save-NNNNNNNN."
        )
    saves = [folder / it for it in names if re.fullmatch(r"save-[0-9]{8,}", it)]
    return sorted(saves, key=_number)


def after(saves: list[Path]) -> str:
    return f"save-{_number(saves[-1]) + 1 if saves else 1:08}"


def _number(save: Path) -> int:
    return int(save.name.removeprefix("save-"))


def damaged(save: Path, what: str) -> StateError:
    return StateError(
        f"the save {save} is damaged: {what}. Put back a good copy, or move it away to start "
        "afresh."
    )


def sign(manifest: dict[str, Any]) -> bytes:
    return json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=1).encode()


def read_manifest(save: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((save / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise StateError(
            f"{save} has no {MANIFEST}, so it is damaged or is not rankwatch's. Put back a good "
            "copy, move it away, or use another --state-dir."
        ) from None
    except ValueError:
        raise damaged(save, f"{MANIFEST} is not JSON") from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise damaged(save, f"{MANIFEST} names no format")
    if manifest["format"] > FORMAT:
        raise StateError(
            f"the save {save} has format {manifest['format']}, and this rankwatch reads format "
            f"{FORMAT}. Upgrade rankwatch, or use another --state-dir."
        )
    if manifest.pop("crc32", None) != _checksum(manifest):
        raise damaged(save, f"{MANIFEST} fails its checksum")
    return manifest


def identity(manifest: dict[str, Any]) -> str:
    return f"{manifest['job']}/{manifest['name']}"


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def discard(folder: Path, doomed: list[Path]) -> None:
    """Renames first, so that nothing half removed is ever taken for a save or published as one."""
    for path in doomed:
        try:
            path.rename(folder / f"{_TRASH}{secrets.token_hex(4)}")
        except OSError:
            # A full disk may have no room even for a new name.
            if path.name.startswith(DRAFT):
                shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{_TRASH}*"):
            shutil.rmtree(path, ignore_errors=True)
