"""Where things lie in a slot: the header, a GPU's digests and tensors, other tensors, the table,
and the pickles. What can grow at every commit comes last, so that the pinned part stays put.
"""

import json
import math
import mmap
import struct
from typing import Any, NamedTuple

import torch

from ..serialize.skeleton import Form

#: Follows the seal: where the table starts, its length, and the length of the pickles.
HEADER = struct.Struct("<3Q")
SEAL_SIZE = 8
DIGESTS_AT = SEAL_SIZE + HEADER.size
_DIGEST_SIZE = 8
#: Buffers grow in such steps, so that a growing list of tensors seldom needs new ones.
GROWTH = 2 << 20
_ALIGNMENT = 64


class Place(NamedTuple):
    """One row of the table."""

    dtype: str
    shape: list[int]
    stride: list[int]
    device: str
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * int(getattr(torch, self.dtype).itemsize)

    def within(self, memory: Any) -> Any:
        """A view of `memory`, the slot as a tensor of bytes."""
        return self.shaped(memory[self.offset : self.offset + self.size])

    def shaped(self, data: Any) -> Any:
        dtype = getattr(torch, self.dtype)
        if not self.size:
            return torch.empty(self.shape, dtype=dtype, device=data.device)
        return data.view(dtype).as_strided(self.shape, self.stride)


class Layout:
    def __init__(self, forms: list[Form], origin: str) -> None:
        self.forms = forms
        #: The one GPU whose copies overlap the next step.
        self.gpu = next((form[3] for form in forms if form[3].type == "cuda"), None)
        self.on_gpu = [number for number, form in enumerate(forms) if form[3] == self.gpu]
        self.on_host = [number for number, form in enumerate(forms) if form[3] != self.gpu]
        self._places: dict[int, Place] = {}
        #: For each tensor that the GPU digests, where that goes. The writer may clear it.
        self.digests = {one: DIGESTS_AT + _DIGEST_SIZE * at for at, one in enumerate(self.on_gpu)}
        self.gpu_start = round_up(DIGESTS_AT + _DIGEST_SIZE * len(self.on_gpu), mmap.PAGESIZE)
        self.gpu_end = self._lay(self.on_gpu, self.gpu_start)
        self.end = self._lay(self.on_host, round_up(self.gpu_end, mmap.PAGESIZE))
        self.places = [self._places[number] for number in range(len(forms))]
        self.table = json.dumps({"origin": origin, "places": self.places}).encode()

    def span_to_compare(self, number: int) -> tuple[int, int]:
        """The bytes of the slot that are equal on two ranks if this tensor is."""
        if (start := self.digests.get(number)) is not None:
            return start, start + _DIGEST_SIZE
        place = self.places[number]
        return place.offset, place.offset + place.size

    def _lay(self, numbers: list[int], offset: int) -> int:
        for number in numbers:
            dtype, shape, stride, device = self.forms[number]
            name = str(dtype).removeprefix("torch.")
            place = Place(name, list(shape), _dense(shape, stride), str(device), offset)
            self._places[number] = place
            offset += round_up(place.size, _ALIGNMENT)
        return offset


class Contents:
    """A sealed slot, for reading."""

    def __init__(self, descriptor: int) -> None:
        # torch wants a writable buffer, and a private one cannot harm the commit.
        self._memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
        start, table_size, pickles_size = HEADER.unpack_from(self._memory, SEAL_SIZE)
        table = json.loads(self._memory[start : start + table_size])
        self.origin: str = table["origin"]
        self.places = [Place(*place) for place in table["places"]]
        self.seal = int.from_bytes(self._memory[:SEAL_SIZE], "little")
        #: Where the pickles end. The slot may be longer.
        self.size: int = start + table_size + pickles_size
        self.pickles = self._memory[start + table_size : self.size]

    def data(self, number: int) -> memoryview:
        place = self.places[number]
        return memoryview(self._memory)[place.offset : place.offset + place.size]

    def view(self, number: int) -> Any:
        """Its storage holds this tensor alone, so `torch.save` writes nothing more."""
        place = self.places[number]
        if not place.size:
            return place.shaped(torch.empty(0, device="cpu"))
        return place.shaped(torch.frombuffer(self.data(number), dtype=torch.uint8))


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def is_dense(tensor: Any) -> bool:
    return list(tensor.stride()) == _dense(tensor.shape, tensor.stride())


def _dense(shape: Any, stride: tuple[int, ...]) -> list[int]:
    """Strides with no gaps or overlaps, in the same order: channels-last stays so."""
    result, step = list(stride), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (stride[dim], -dim)):
        if shape[dim] != 1:
            result[dim] = step
            step *= max(shape[dim], 1)
    return result
