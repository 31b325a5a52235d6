"""Writes a commit to disk. One saver runs for each rank, and they meet in the state folder.

Rank 0 makes a draft folder and lists there the digests of what it holds. Each rank writes the
records that it alone holds, and then its part, which says what they are. When all parts are
there, rank 0 adds torch's metadata and the manifest, and renames the draft.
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

from . import catalog, outline, saves
from .errors import StateError
from .layout import Contents
from .objects import dotted

_DIGESTS = "digests.json"
_DRAFT_PATIENCE = 120.0
#: How long a draft may stay as it is, before the ranks that it waits for are given up.
_STALL_PATIENCE = 600.0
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
    manifest = {"format": saves.FORMAT, "job": job, "name": name, "world_size": world_size}
    tag = hashlib.sha256(saves.identity(manifest).encode()).hexdigest()[:16]
    draft = folder / f"{saves.DRAFT}{tag}"
    try:
        if rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            _replaceable(folder, job, contents.origin)
            # What killed savers have left could keep this save from fitting.
            saves.discard(folder, list(folder.glob(f"{saves.DRAFT}*")))
            draft.mkdir()
        part, records = _plan(contents)
        if rank == 0:
            _write_file(draft / _DIGESTS, json.dumps(list(records)).encode())
        else:
            _wait_for_draft(draft, rank)
            _wait_for_files(draft, {_DIGESTS})
            for digest in json.loads((draft / _DIGESTS).read_bytes()):
                records.pop(digest, None)
        part["records"] = _write_records(draft / saves.data_file(rank), records)
        _write_file(draft / saves.part_file(rank), json.dumps(part).encode())
        if rank == 0:
            _wait_for_files(draft, set(map(saves.part_file, range(world_size))))
            _complete(draft, manifest)
            older = _replaceable(folder, job, contents.origin)
            draft.rename(folder / saves.after(older))
            _sync_folder(folder)
            saves.discard(folder, older)
    except Exception as error:
        saves.discard(folder, [draft])
        if isinstance(error, FileNotFoundError) and draft.name in str(error.filename):
            time.sleep(_DEFERENCE)
            raise StateError(f"another rank gave up the save in {folder}.") from None
        if isinstance(error, OSError):
            raise StateError(
                f"rank {rank} cannot write to {folder}: {error.strerror or error}. The folder "
                "must be writable, with room for two saves. The previous save, if any, is whole."
            ) from error
        raise


def _replaceable(folder: Path, job: str, origin: str) -> list[Path]:
    older = saves.listed(folder)
    if older:
        manifest = saves.read_manifest(older[-1])
        if manifest["job"] != job and saves.identity(manifest) != origin:
            raise StateError(
                f"{older[-1]} was written by job {manifest['job']}, and this job did not resume "
                "from it, so it is left alone. Give each job its own --state-dir."
            )
    return older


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
    tensors = [[digest, it.device] for digest, it in zip(digests, contents.places, strict=True)]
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
    with _durable(path) as file:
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


def _complete(draft: Path, manifest: dict[str, Any]) -> None:
    ranks = range(manifest["world_size"])
    files = {it: (draft / it).read_bytes() for it in map(saves.part_file, ranks)}
    parts = [json.loads(it) for it in files.values()]
    files[saves.METADATA] = catalog.metadata(parts)
    _write_file(draft / saves.METADATA, files[saves.METADATA])
    checksums = {name: zlib.crc32(data) for name, data in files.items()}
    whole = {**manifest, "time": time.time(), "files": checksums}
    _write_file(draft / saves.MANIFEST, saves.sign(whole))
    (draft / _DIGESTS).unlink()
    _sync_folder(draft)


@contextlib.contextmanager
def _durable(path: Path) -> Iterator[Any]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _write_file(path: Path, data: bytes) -> None:
    """Whoever sees the name sees all of the file."""
    unfinished = path.with_name(f"{path.name}.tmp")
    with _durable(unfinished) as file:
        file.write(data)
    unfinished.rename(path)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems refuse.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _polls() -> Iterator[float]:
    """Yields the time, less and less often. Pollers list folders: NFS caches a failed look-up."""
    pause = 0.005
    while True:
        yield time.monotonic()
        time.sleep(pause)
        pause = min(pause * 1.3, 0.25)


def _wait_for_draft(draft: Path, rank: int) -> None:
    deadline = time.monotonic() + _DRAFT_PATIENCE
    for now in _polls():
        with contextlib.suppress(FileNotFoundError):
            if draft.name in os.listdir(draft.parent):
                return
        if now > deadline:
            raise StateError(
                f"rank {rank} has not seen rank 0's draft in {draft.parent} for "
                f"{_DRAFT_PATIENCE:.0f} s. The --state-dir must be shared by all hosts."
            )


def _wait_for_files(draft: Path, names: set[str]) -> None:
    deadline, progress = time.monotonic() + _STALL_PATIENCE, -1
    for now in _polls():
        if not (missing := names - set(os.listdir(draft))):
            return
        if now > deadline:
            before, progress = progress, sum(it.stat().st_size for it in draft.glob("*.distcp"))
            deadline = now + _STALL_PATIENCE
            if progress == before:
                raise StateError(
                    f"the save in {draft.parent} has stalled without {min(missing)}. Check that "
                    "all hosts are up, and share the --state-dir."
                )
