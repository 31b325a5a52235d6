"""Reads a save's files, and checks each byte before it is used."""

import io
import json
import os
import zlib
from pathlib import Path
from typing import Any

import torch

from ..memory.layout import Place
from . import catalog, saves


class Reader:
    def __init__(self, save: Path) -> None:
        self.save, self.name = save, str(save)
        self.manifest = saves.read_manifest(save)
        self.world_size: int = self.manifest["world_size"]
        self._parts: dict[int, catalog.Part] = {}
        self._places_by_rank: dict[int, dict[str, Place]] = {}
        self._checked: set[tuple[str, str]] = set()

    def part(self, rank: int) -> catalog.Part:
        if rank not in self._parts:
            self._parts[rank] = json.loads(self._file(saves.part_file(rank)))
        return self._parts[rank]

    def record(self, rank: int, digest: str) -> bytes:
        file, *place = catalog.locate(self.part, rank, digest)
        data = self._read(file, *place)
        self._checked.add((file, digest))
        return data

    def tensor(self, rank: int, digest: str) -> Any:
        data = io.BytesIO(self.record(rank, digest))
        place = self._places(rank).get(digest)
        if place is None or not place.size:
            return torch.load(data, map_location="cpu", weights_only=True)
        # The record's pickle would say no more, and takes five times as long.
        archive = torch._C.PyTorchFileReader(data)
        storage = archive.get_storage_from_record(
            "data/0", place.size, torch.uint8
        ).untyped_storage()
        tensor = torch.empty(0, dtype=getattr(torch, place.dtype), device="cpu")
        return tensor.set_(storage, 0, place.shape, place.stride)

    def _places(self, rank: int) -> dict[str, Place]:
        """By their digests. Saves before format 3 list none."""
        if rank not in self._places_by_rank:
            pairs = zip(self.part(rank)["tensors"], self.part(rank).get("forms", ()), strict=False)
            self._places_by_rank[rank] = {
                one[0]: Place(dtype, shape, stride, "cpu", 0)
                for one, (dtype, shape, stride) in pairs
            }
        return self._places_by_rank[rank]

    def crop(self, rank: int, digest: str, box: tuple[slice, ...]) -> Any:
        return self.tensor(rank, digest)[box]

    def check_rest(self, rank: int, world_size: int) -> None:
        """Whatever of this rank's share has not been read. The shares add up to every byte."""
        if rank == 0:
            self._file(saves.METADATA)
        for writer in range(rank, self.world_size, world_size):
            for file, records in catalog.files_of(self.part(writer), writer).items():
                self._check(file, records)

    def check_frozen(self, rank: int) -> None:
        self._check(saves.frozen_file(rank), self.part(rank)["frozen"])

    def _check(self, file: str, records: dict[str, Any]) -> None:
        for digest, place in records.items():
            if (file, digest) not in self._checked:
                self._read(file, *place)
                self._checked.add((file, digest))
        self._read(file, sum(place[1] for place in records.values()), -1, zlib.crc32(b""))

    def _file(self, name: str) -> bytes:
        return self._read(name, 0, -1, self.manifest["files"][name])

    def _read(self, name: str, offset: int, length: int, crc32: int) -> bytes:
        try:
            with (self.save / name).open("rb") as file:
                file.seek(offset, os.SEEK_SET)
                data = file.read(length)
        except FileNotFoundError:
            raise saves.DamagedError(self.save, f"{name} is missing") from None
        if len(data) < length:
            raise saves.DamagedError(self.save, f"{name} is cut short")
        if zlib.crc32(data) != crc32:
            raise saves.DamagedError(self.save, f"{name} fails its checksum")
        return data
