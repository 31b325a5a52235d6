"""Reads a sealed slot."""

import collections
import ctypes
import json
import mmap
import os
from typing import Any

import torch

from ... import _native
from .layout import HEADER, SEAL_SIZE, Place


class Contents:
    def __init__(self, descriptor: int, pool: int | None = None) -> None:
        """`pool` is the memory of the host's pool, where the commit may have blocks."""
        self._descriptors = descriptor, pool
        header = os.pread(descriptor, SEAL_SIZE + HEADER.size, 0)
        start, table_size, pickles_size, _, blocks = HEADER.unpack_from(header, SEAL_SIZE)
        self.seal = int.from_bytes(header[:SEAL_SIZE], "little")
        #: Where the pickles end.
        self.size: int = start + table_size + pickles_size
        # torch wants a writable buffer, and a private one cannot harm the commit.
        if blocks:
            self._memory = mmap.mmap(-1, self.size, access=mmap.ACCESS_COPY)
            address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            _native.map_commit(descriptor, pool, address)
        else:
            self._memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
        table = json.loads(self._memory[start : start + table_size])
        self.origin: str = table["origin"]
        self.places = [Place(*place) for place in table["places"]]
        #: The numbers of the tensors that later commits are likely to have unchanged.
        self.frozen: list[int] = table["frozen"]
        self.pickles = self._memory[start + table_size : self.size]

    def data(self, number: int) -> memoryview:
        place = self.places[number]
        return memoryview(self._memory)[place.offset : place.offset + place.size]

    def view(self, number: int) -> Any:
        """Its storage holds this tensor alone, so `torch.save` writes nothing more."""
        place = self.places[number]
        if not place.size:
            return place.empty("cpu")
        return place.shaped(torch.frombuffer(self.data(number), dtype=torch.uint8))

    def copies(self, devices: dict[str, Any]) -> list[Any]:
        """All tensors, each on the device that is given for its own."""
        found, spans = [], collections.defaultdict(list)
        for number, place in enumerate(self.places):
            if (device := devices[place.device]).type in ("cpu", "cuda"):
                found.append(tensor := place.empty(device))
                spans[device].append((tensor.data_ptr(), tensor.nbytes, place.offset))
            else:
                found.append(self.view(number).to(device))
        for device, theirs in spans.items():
            with torch.cuda.device(device if device.type == "cuda" else -1):
                if device.type == "cuda":
                    # Queued work may still be using the memory that torch has just handed out.
                    torch.cuda.synchronize()
                self._load(device, theirs)
        return found

    def _load(self, device: Any, spans: list[tuple[int, int, int]]) -> None:
        _native.load_tensors(*self._descriptors, spans, device.type == "cuda")
