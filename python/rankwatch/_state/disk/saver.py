"""Writes a commit to disk. One saver runs for each rank, and they meet in the state folder.

Rank 0 makes a draft folder and lists there the digests of what it holds. Each rank writes the
records that it alone holds, and then its part, which says what they are. When all parts are
there, rank 0 adds torch's metadata and the manifest, and publishes the draft.

A lost rank's saver runs on the host that holds its copy. So both sides of a partition may be
writing a save at once, each in a draft of its own.
"""

import contextlib
import functools
import hashlib
import json
import os
import secrets
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..._util.warn import say
from ..errors import StateError
from ..memory.contents import Contents
from . import catalog, drafts, frozen, outline, parts, saves
from .lineage import Lineage, SupersededError
from .retention import Retention

_DRAFT_TIMEOUT = 120.0
#: How long a draft may stay as it is, before the ranks that it waits for are given up.
_STALL_TIMEOUT = 600.0
#: A rank whose draft was taken away waits this long, so that the rank at fault speaks first.
_DEFERENCE = 2.0
_MOST_RACES = 20
_Result = TypeVar("_Result")


def save(
    contents: Contents,
    folder: Path,
    rank: int,
    world_size: int,
    job: str,
    name: str,
    keep: int = 1,
    after_failure: bool = False,
) -> None:
    """Writes nothing if the folder has this commit or a later one.

    `name` is the same for the savers of one save, and for no others that may run meanwhile.
    """
    commit = outline.Outline(contents)
    lineage = Lineage(job, commit.contents.origin, commit.notes)
    manifest: dict[str, Any] = {"format": saves.FORMAT, "job": job, "name": name}
    manifest |= {"world_size": world_size, **lineage.progress._asdict()}
    # Parts of different commits never meet in one draft, whatever the saves are called.
    words = f"{saves.identity(manifest)} {commit.contents.seal} {commit.contents.origin}"
    label = drafts.Label(lineage.progress, hashlib.sha256(words.encode()).hexdigest()[:16])
    retention = Retention(folder, lineage, label)
    try:
        written_as = _write(commit, folder, rank, manifest, retention)
        if rank == 0:
            retention.tidy(written_as, None if after_failure else keep)
    except SupersededError as error:
        if rank == 0:
            retention.link_latest()
            if error.is_news:
                say(str(error))
    except OSError as error:
        raise StateError(
            f"rank {rank} cannot write to {folder}: {error.strerror or error}. The folder "
            "must be writable, with room for two saves."
        ) from error


def _write(
    commit: outline.Outline, folder: Path, rank: int, manifest: dict[str, Any], retention: Retention
) -> str:
    """On rank 0, it returns the name under which the save is published."""
    draft = None
    try:
        if rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            retention.make_room()
            draft = _despite_rivals(lambda: retention.with_room(_begin, folder, retention))
        part, records = parts.describe(commit)
        if draft is not None:
            retention.with_room(_write_json, draft.path / drafts.DIGESTS, list(records))
        else:
            draft = _wait_for_draft(folder, rank, retention)
            (digests,) = _wait_for_files(draft, [drafts.DIGESTS]).values()
            for digest in json.loads(digests):
                records.pop(digest, None)
        part["forms"] = [place[:3] for place in commit.contents.places]
        kept_apart = [part["tensors"][number][0] for number in commit.contents.frozen]
        if apart := {digest: records.pop(digest) for digest in kept_apart if digest in records}:
            file = draft.path / saves.frozen_file(rank)
            linked = frozen.link_from_last_save(folder, rank, list(apart), file)
            part["frozen"] = linked or retention.with_room(_write_records, file, apart)
        data_file = draft.path / saves.data_file(rank)
        part["records"] = retention.with_room(_write_records, data_file, records)
        retention.with_room(_write_json, draft.path / saves.part_file(rank), part)
        if rank != 0:
            return ""
        files = _wait_for_files(draft, list(map(saves.part_file, range(manifest["world_size"]))))
        described = list(map(json.loads, files.values()))
        written = [file for at, one in enumerate(described) for file in catalog.files_of(one, at)]
        files[saves.METADATA] = catalog.metadata(described)
        retention.with_room(_write_file, draft.path / saves.METADATA, files[saves.METADATA])
        (draft.path / drafts.DIGESTS).unlink(missing_ok=True)
        manifest = manifest | {"files": {name: zlib.crc32(data) for name, data in files.items()}}
        publish = functools.partial(_publish, draft, manifest, written, retention)
        return _despite_rivals(lambda: retention.with_room(publish))
    except Exception as error:
        if draft is not None:
            draft.discard()
        if not isinstance(error, FileNotFoundError):
            raise
        retention.check()  # The saver of a later commit may have removed the draft.
        if draft is None:
            raise
        time.sleep(_DEFERENCE)
        raise StateError(f"another rank gave up the save in {folder}.") from None


def _despite_rivals(attempt: Callable[[], _Result]) -> _Result:
    """The other side of a partition may take the next save's name first."""
    for _ in range(_MOST_RACES):
        with contextlib.suppress(FileExistsError):
            return attempt()
        time.sleep(secrets.randbelow(100) / 1000)
    return attempt()


def _begin(folder: Path, retention: Retention) -> drafts.Draft:
    name = retention.next_save()["folder"]
    # Other drafts may be alive, on the other side of a partition.
    drafts.sweep(folder, lambda draft: draft.label.tag == retention.label.tag)
    return drafts.begin(folder, retention.label, name)


def _publish(
    draft: drafts.Draft, manifest: dict[str, Any], written: list[str], retention: Retention
) -> str:
    """The rename fails if another save has appeared since the folder was checked."""
    place = retention.next_save() | ({"folder": draft.path.name} if draft.marker else {})
    expected = {*manifest["files"], *written}
    if missing := expected.difference(os.listdir(draft.path)):
        raise FileNotFoundError(min(missing))
    _write_file(draft.path / saves.MANIFEST, saves.sign(manifest | place | {"time": time.time()}))
    draft.publish(place["folder"])
    return str(place["folder"])


class _Record:
    """Counts what passes into a file. It keeps an error, which `torch.save` would garble."""

    def __init__(self, write: Callable[[Any], int]) -> None:
        self._write = write
        self.length = self.crc32 = 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                self.length += self._write(data)
                self.crc32 = zlib.crc32(data, self.crc32)
            except OSError as error:
                self.error = error
        return len(data)

    def flush(self) -> None:
        """The file is flushed once, at its end."""


def _write_records(path: Path, records: dict[str, Any]) -> dict[str, tuple[int, int, int]]:
    written, offset = {}, 0
    with drafts.durable(path) as file:
        for digest, contents in records.items():
            record = _Record(file.write)
            if isinstance(contents, torch.Tensor):
                torch.save(contents, record)
            else:
                record.write(contents())
            if record.error is not None:
                raise record.error
            written[digest] = (offset, record.length, record.crc32)
            offset += record.length
    return written


def _write_file(path: Path, data: bytes) -> None:
    with drafts.durable(path) as file:
        file.write(data)


def _write_json(path: Path, value: dict[str, Any] | list[str]) -> None:
    """A reader knows that it has all of the file when that parses, so no rename is needed."""
    _write_file(path, json.dumps(value).encode())


def _polls() -> Iterator[float]:
    """Yields the time, less and less often. Pollers list folders: NFS caches a failed look-up."""
    pause = 0.005
    while True:
        yield time.monotonic()
        time.sleep(pause)
        pause = min(pause * 1.3, 0.25)


def _wait_for_draft(folder: Path, rank: int, retention: Retention) -> drafts.Draft:
    began = time.monotonic()
    deadline, next_check = began + _DRAFT_TIMEOUT, began + _DEFERENCE
    for now in _polls():
        if draft := drafts.find(folder, retention.label.tag):
            return draft
        if now > next_check:  # Rank 0 makes no draft for a save that is not wanted.
            retention.check()
            next_check = now + _DEFERENCE
        if now > deadline:
            break
    raise StateError(
        f"rank {rank} has not seen rank 0's draft in {folder} for {_DRAFT_TIMEOUT:.0f} s. The "
        "--state-dir must be shared by all hosts."
    )


def _wait_for_files(draft: drafts.Draft, names: list[str]) -> dict[str, bytes]:
    """The contents of these JSON files, once each is whole."""
    deadline, progress = time.monotonic() + _STALL_TIMEOUT, -1
    whole: dict[str, bytes] = {}
    for now in _polls():
        for name in set(os.listdir(draft.path)).intersection(names).difference(whole):
            # Some bucket mounts refuse to open a file while it is being written.
            with contextlib.suppress(ValueError, PermissionError, FileNotFoundError):
                json.loads(data := (draft.path / name).read_bytes())
                whole[name] = data
        if len(whole) == len(names):
            return {name: whole[name] for name in names}
        if now > deadline:
            before, progress = progress, draft.size()
            deadline = now + _STALL_TIMEOUT
            if progress == before:
                break
    raise StateError(
        f"the save in {draft.path.parent} has stalled without {min(set(names) - set(whole))}. "
        "Check that all hosts are up, and share the --state-dir."
    )
