"""Reads a commit in the hosts' memory as if it were a save, and only the bytes that are needed."""

import collections
import ctypes
from typing import Any

import torch

from ..disk import catalog
from ..memory.layout import Place
from .local import Agent


class Reader:
    name = "the commit in memory"

    def __init__(self, agent: Agent, rank: int) -> None:
        """`rank` is this process's, in the new job."""
        self.world_size = agent.commit.world_size
        self._agent, self._rank = agent, rank
        self._indexes = [agent.index(old_rank) for old_rank in range(self.world_size)]
        self.origin: str = self._indexes[0]["origin"]
        #: For each digest, the ranks that have such a tensor, and its number there.
        self._copies: dict[str, dict[int, int]] = collections.defaultdict(dict)
        for old_rank, index in enumerate(self._indexes):
            for number, (digest, _) in enumerate(index["part"]["tensors"]):
                self._copies[digest][old_rank] = number

    def part(self, rank: int) -> catalog.Part:
        part: catalog.Part = self._indexes[rank]["part"]
        return part

    def record(self, rank: int, digest: str) -> bytes:
        """A resume asks for no record but the pickles."""
        assert digest == self.part(rank)["pickles"]
        offset, length = self._indexes[rank]["pickles"]
        pickles = bytearray(length)
        self._agent.read_into(memoryview(pickles), rank, offset)
        return bytes(pickles)

    def tensor(self, rank: int, digest: str) -> Any:
        rank, place = self._nearest(digest)
        return place.shaped(self._read(rank, place.offset, place.size))

    def crop(self, rank: int, digest: str, box: tuple[slice, ...]) -> Any:
        """Reads from the box's first element to its last."""
        rank, place = self._nearest(digest)
        dtype, steps = getattr(torch, place.dtype), list(zip(box, place.stride, strict=True))
        first = sum(span.start * stride for span, stride in steps)
        count = sum((span.stop - 1) * stride for span, stride in steps) + 1 - first
        data = self._read(rank, place.offset + first * dtype.itemsize, count * dtype.itemsize)
        return data.view(dtype).as_strided([span.stop - span.start for span in box], place.stride)

    def _nearest(self, digest: str) -> tuple[int, Place]:
        """What many ranks have alike comes from this host, or else not from one host for all."""
        numbers = self._copies[digest]
        ranks = sorted(self._agent.at_hand & numbers.keys()) or list(numbers)
        rank = ranks[self._rank % len(ranks)]
        return rank, Place(*self._indexes[rank]["places"][numbers[rank]])

    def _read(self, rank: int, offset: int, length: int) -> Any:
        data = torch.empty(length, dtype=torch.uint8, device="cpu")
        if length:
            room = (ctypes.c_char * length).from_address(data.data_ptr())
            self._agent.read_into(memoryview(room).cast("B"), rank, offset)
        return data
