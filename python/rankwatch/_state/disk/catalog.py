"""Puts the ranks' parts of a save together: what is shared, what is sharded, and what differs."""

import itertools
import math
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..adapters.objects import Path
from . import saves

Part = dict[str, Any]
Entry = dict[str, Any]


class Item(NamedTuple):
    """One key of the checkpoint. Each piece is a rank and its entry."""

    #: The shards of the whole, or else the value of the first rank that has one.
    pieces: list[tuple[int, Entry]]
    #: The ranks whose value is another.
    others: list[tuple[int, Entry]]
    is_sharded: bool
    #: Whether `pieces` stands for every rank.
    is_common: bool

    @property
    def path(self) -> Path:
        return tuple(self.pieces[0][1]["path"])


def items(parts: list[Part]) -> Iterator[tuple[str, Item]]:
    for key in dict.fromkeys(itertools.chain.from_iterable(part["entries"] for part in parts)):
        held = [
            (rank, part["entries"][key])
            for rank, part in enumerate(parts)
            if key in part["entries"]
        ]
        pieces = _tiling(held)
        others = (
            []
            if pieces
            else [holder for holder in held if holder[1]["digest"] != held[0][1]["digest"]]
        )
        is_common = len(held) == len(parts) and not others
        yield key, Item(pieces or held[:1], others, bool(pieces), is_common)


def _tiling(held: list[tuple[int, Entry]]) -> list[tuple[int, Entry]]:
    """One copy of each shard, if these are the shards of one tensor."""
    first = held[0][1]
    if "whole" not in first:
        return []
    shards: dict[tuple[int, ...], tuple[int, Entry]] = {}
    for rank, entry in held:
        if (entry.get("whole"), entry.get("dtype")) != (first["whole"], first["dtype"]):
            return []
        if math.prod(entry["sizes"]):
            known = shards.setdefault(tuple(entry["offsets"]), (rank, entry))
            if known[1]["digest"] != entry["digest"]:
                return []
    covered = sum(math.prod(entry["sizes"]) for _, entry in shards.values())
    return (list(shards.values()) or held[:1]) if covered == math.prod(first["whole"]) else []


def locate(part: Callable[[int], Part], rank: int, digest: str) -> tuple[str, int, int, int]:
    """The file that has this record of `rank`'s, and its offset, length and checksum."""
    for writer in (rank, 0):
        for file, records in files_of(part(writer), writer).items():
            if digest in records:
                offset, length, checksum = records[digest]
                return file, offset, length, checksum
    raise KeyError(digest)


def files_of(part: Part, rank: int) -> dict[str, dict[str, Any]]:
    """The records in each file that this rank has written."""
    files = {saves.data_file(rank): part["records"]}
    return files | {saves.frozen_file(rank): part["frozen"]} if "frozen" in part else files


def metadata(parts: list[Part]) -> bytes:
    """The file by which torch.distributed.checkpoint reads the save."""
    from torch.distributed.checkpoint import filesystem
    from torch.distributed.checkpoint import metadata as dcp

    described, paths, places = {}, {}, {}

    def add(key: str, path: Path, pieces: list[tuple[int, Entry]], is_sharded: bool) -> None:
        chunks = []
        for rank, entry in pieces:
            offsets = None
            if "sizes" in entry:
                offsets = torch.Size(entry["offsets"] if is_sharded else [0] * len(entry["sizes"]))
                chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(entry["sizes"])))
            file, offset, length, _ = locate(parts.__getitem__, rank, entry["digest"])
            places[dcp.MetadataIndex(key, offsets)] = filesystem._StorageInfo(file, offset, length)
        paths[key], first = path, pieces[0][1]
        if chunks:
            properties = dcp.TensorProperties(dtype=getattr(torch, first["dtype"]))
            size = torch.Size(first["whole" if is_sharded else "sizes"])
            described[key] = dcp.TensorStorageMetadata(properties, size, chunks)
        else:
            described[key] = dcp.BytesStorageMetadata()

    for key, item in items(parts):
        add(key, item.path, item.pieces, item.is_sharded)
        for rank, entry in item.others:
            # No keyword of a State begins with an underscore.
            add(f"_rank{rank}.{key}", (f"_rank{rank}", key), [(rank, entry)], False)
    whole = dcp.Metadata(described, paths, places, dcp.StorageMeta())
    whole.version = "1.0.0"
    return pickle.dumps(whole, protocol=4)
