"""Writes a commit to disk. One saver runs for each rank, and they meet in the state folder.

Rank 0 makes a draft folder and lists there the digests of what it holds. Each rank writes the
records that it alone holds, and then its part, which says what they are. When all parts are
there, rank 0 adds torch's metadata and the manifest, and publishes the draft.
"""

import contextlib
import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ..adapters.objects import dotted
from ..errors import StateError
from ..memory.layout import Contents
from . import catalog, drafts, outline, saves
from .retention import Retention

_DRAFT_TIMEOUT = 120.0
#: How long a draft may stay as it is, before the ranks that it waits for are given up.
_STALL_TIMEOUT = 600.0
#: A rank whose draft was taken away waits this long, so that the rank at fault speaks first.
_DEFERENCE = 2.0


def save(
    descriptor: int,
    folder: Path,
    rank: int,
    world_size: int,
    job: str,
    name: str,
    keep: int = 1,
    after_failure: bool = False,
) -> None:
    contents = Contents(descriptor)
    manifest: dict[str, Any] = {"format": saves.FORMAT, "job": job, "name": name}
    manifest["world_size"] = world_size
    tag = hashlib.sha256(saves.identity(manifest).encode()).hexdigest()[:16]
    retention = Retention(folder, job, contents.origin)
    draft = None
    try:
        if rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            manifest |= retention.next_save()
            # What killed savers have left could keep this save from fitting.
            drafts.sweep(folder)
            retention.make_room()
            draft = retention.with_room(drafts.begin, folder, tag, manifest["folder"])
        part, records = _plan(contents)
        if draft is not None:
            retention.with_room(_write_json, draft.path / drafts.DIGESTS, list(records))
        else:
            draft = _wait_for_draft(folder, tag, rank)
            (digests,) = _wait_for_files(draft.path, [drafts.DIGESTS]).values()
            for digest in json.loads(digests):
                records.pop(digest, None)
        data_file = draft.path / saves.data_file(rank)
        part["records"] = retention.with_room(_write_records, data_file, records)
        retention.with_room(_write_json, draft.path / saves.part_file(rank), part)
        if rank == 0:
            parts = _wait_for_files(draft.path, list(map(saves.part_file, range(world_size))))
            retention.refuse_strangers()
            retention.with_room(_complete, draft.path, manifest, parts)
            retention.with_room(draft.publish, manifest["folder"])
    except Exception as error:
        if draft is not None:
            draft.discard()
        if isinstance(error, FileNotFoundError) and draft is not None:
            time.sleep(_DEFERENCE)
            raise StateError(f"another rank gave up the save in {folder}.") from None
        if isinstance(error, OSError):
            raise StateError(
                f"rank {rank} cannot write to {folder}: {error.strerror or error}. The folder "
                "must be writable, with room for two saves."
            ) from error
        raise
    if rank == 0:
        retention.tidy(manifest["folder"], None if after_failure else keep)


def _plan(contents: Contents) -> tuple[dict[str, Any], dict[str, Any]]:
    """This rank's part, and what to write for each digest: a tensor, or a function for bytes."""

    def tensor_digest(number: int) -> str:
        digest = hashlib.sha256(repr(contents.places[number][:3]).encode())
        digest.update(contents.data(number))
        return digest.hexdigest()[: outline.DIGEST_LENGTH]

    with ThreadPoolExecutor(4) as pool:
        digests = list(pool.map(tensor_digest, range(len(contents.places))))
    pickles = hashlib.sha256(contents.pickles).hexdigest()[: outline.DIGEST_LENGTH]
    records: dict[str, Any] = {pickles: lambda: contents.pickles}
    records |= {digest: contents.view(number) for number, digest in enumerate(digests)}

    entries: dict[str, dict[str, Any]] = {}
    for path, leaf in outline.entries(contents):
        entry: dict[str, Any] = {"path": path}
        if isinstance(leaf, outline.Reference):
            place = contents.places[leaf.number]
            entry |= {"digest": digests[leaf.number], "tensor": leaf.number}
            entry |= {"dtype": place.dtype, "sizes": place.shape}
            if leaf.placing is not None and leaf.placing.is_slice:
                entry |= {"whole": leaf.placing.shape, "offsets": leaf.placing.offsets}
        else:
            entry["digest"] = outline.digest(leaf, digests)
            records[entry["digest"]] = lambda leaf=leaf: outline.serialize(leaf, contents)
        key = dotted(path)
        while key in entries:  # As with the keys 1 and "1".
            key += "'"
        entries[key] = entry
    tensors = [
        [digest, place.device] for digest, place in zip(digests, contents.places, strict=True)
    ]
    return {"pickles": pickles, "tensors": tensors, "entries": entries}, records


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


def _complete(draft: Path, manifest: dict[str, Any], parts: dict[str, bytes]) -> None:
    metadata = catalog.metadata(list(map(json.loads, parts.values())))
    _write_file(draft / saves.METADATA, metadata)
    (draft / drafts.DIGESTS).unlink(missing_ok=True)
    files = parts | {saves.METADATA: metadata}
    checksums = {name: zlib.crc32(data) for name, data in files.items()}
    whole = {**manifest, "time": time.time(), "files": checksums}
    _write_file(draft / saves.MANIFEST, saves.sign(whole))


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


def _wait_for_draft(folder: Path, tag: str, rank: int) -> drafts.Draft:
    deadline = time.monotonic() + _DRAFT_TIMEOUT
    for now in _polls():
        if draft := drafts.find(folder, tag):
            return draft
        if now > deadline:
            break
    raise StateError(
        f"rank {rank} has not seen rank 0's draft in {folder} for {_DRAFT_TIMEOUT:.0f} s. The "
        "--state-dir must be shared by all hosts."
    )


def _wait_for_files(draft: Path, names: list[str]) -> dict[str, bytes]:
    """The contents of these JSON files, once each is whole."""
    deadline, progress = time.monotonic() + _STALL_TIMEOUT, -1
    whole: dict[str, bytes] = {}
    for now in _polls():
        for name in set(os.listdir(draft)).intersection(names).difference(whole):
            # Some bucket mounts refuse to open a file while it is being written.
            with contextlib.suppress(ValueError, PermissionError, FileNotFoundError):
                json.loads(data := (draft / name).read_bytes())
                whole[name] = data
        if len(whole) == len(names):
            return {name: whole[name] for name in names}
        if now > deadline:
            before, progress = progress, sum(file.stat().st_size for file in draft.glob("*.distcp"))
            deadline = now + _STALL_TIMEOUT
            if progress == before:
                break
    raise StateError(
        f"the save in {draft.parent} has stalled without {min(set(names) - set(whole))}. Check "
        "that all hosts are up, and share the --state-dir."
    )
