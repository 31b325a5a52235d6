"""Where things lie in a commit: the header, a GPU's digests and tensors, other tensors, the blocks
that are in the host's pool, the table, and the pickles. What can grow at every commit comes last.

Its slot leaves the blocks out, and ends with a list of their places in the pool.
"""

import hashlib
import json
import math
import mmap
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..serialize.skeleton import Form

#: Follows the seal: where the table starts, its length, the length of the pickles, where the blocks
#: start, and how many there are. `crates/memory/src/image.rs` reads it too.
HEADER = struct.Struct("<5Q")
SEAL_SIZE = 8
DIGESTS_AT = SEAL_SIZE + HEADER.size
#: Of a block's entry in the list.
LISTED_SIZE = 16
#: Buffers grow in such steps, so that a growing list of tensors seldom needs new ones.
GROWTH = 2 << 20
_DIGEST_SIZE = 8
_ALIGNMENT = 64
_BLOCK = 16 << 20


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
        if not self.size:
            return self.empty(data.device)
        return data.view(getattr(torch, self.dtype)).as_strided(self.shape, self.stride)

    def empty(self, device: Any) -> Any:
        dtype = getattr(torch, self.dtype)
        return torch.empty_strided(self.shape, self.stride, dtype=dtype, device=device)


class Region(NamedTuple):
    """Tensors for the pool."""

    numbers: list[int]
    #: The ranks that replicate them, or none if they are frozen.
    members: tuple[int, ...]
    device: Any


class Block(NamedTuple):
    #: In the slot's list.
    number: int
    start: int
    length: int
    #: The same wherever the same tensors are cut in the same way.
    key: int
    is_frozen: bool


class Layout:
    def __init__(
        self,
        forms: list[Form],
        origin: str,
        regions: Sequence[Region] = (),
        frozen: Sequence[int] = (),
        has_digests: bool = True,
    ) -> None:
        """`has_digests` says that the GPU can make them. If not, its tensors are not pooled."""
        self.forms, self.regions, self.frozen = forms, regions, frozen
        self.gpu = gpu_of(forms)
        self.on_gpu = [number for number, form in enumerate(forms) if form[3] == self.gpu]
        devices = [torch.device("cpu"), *[self.gpu] * has_digests]
        regions = [region for region in regions if region.device in devices]
        pooled = {number for region in regions for number in region.numbers}
        others = [number for number, form in enumerate(forms) if form[3] != self.gpu]
        self.on_host = [number for number in others if number not in pooled]
        self.pooled_on_host = [number for number in others if number in pooled]
        digested = enumerate(self.on_gpu if has_digests else [])
        self._digests = {number: DIGESTS_AT + _DIGEST_SIZE * at for at, number in digested}

        self._places: dict[int, Place] = {}
        self.gpu_start = _paged(DIGESTS_AT + _DIGEST_SIZE * len(self._digests))
        self.gpu_end = self._lay([one for one in self.on_gpu if one not in pooled], self.gpu_start)
        #: Where the table starts in the slot, and in the commit.
        self.own_end = self.end = self._lay(self.on_host, _paged(self.gpu_end))
        self.blocks: list[Block] = []
        self.blocks_on_gpu: list[Block] = []
        self.blocks_on_host: list[Block] = []
        if regions:
            self.own_end = self.end = _paged(self.end)
        for region in regions:
            self._cut(region)
        staged = sum(block.length for block in self.blocks_on_gpu if not block.is_frozen)
        #: Of a buffer for the GPU's tensors that are not frozen.
        self.staged_size = round_up(max(self.gpu_end - self.gpu_start + staged, 1), GROWTH)
        self.places = [self._places[number] for number in range(len(forms))]
        table = {"origin": origin, "places": self.places, "frozen": list(frozen)}
        self.table = json.dumps(table).encode()

    def span_to_compare(self, number: int) -> tuple[int, int]:
        """The bytes of the commit that are equal on two ranks if this tensor is."""
        if (start := self._digests.get(number)) is not None:
            return start, start + _DIGEST_SIZE
        place = self.places[number]
        return place.offset, place.offset + place.size

    def frozen_in(self, block: Block) -> set[int]:
        places = ((number, self.places[number]) for number in self.frozen)
        end = block.start + block.length
        return {number for number, one in places if block.start - one.size < one.offset < end}

    def _lay(self, numbers: list[int], offset: int) -> int:
        for number in numbers:
            dtype, shape, stride, device = self.forms[number]
            name = str(dtype).removeprefix("torch.")
            place = Place(name, list(shape), _dense(shape, stride), str(device), offset)
            self._places[number] = place
            offset += round_up(place.size, _ALIGNMENT)
        return offset

    def _cut(self, region: Region) -> None:
        first, self.end = self.end, _paged(self._lay(region.numbers, self.end))
        forms = [self._places[number][:3] for number in region.numbers]
        name = hashlib.sha256(repr((region.members, region.device.type, forms)).encode()).digest()
        for start in range(first, self.end, _BLOCK):
            key = hashlib.sha256(name + b"%d" % (start - first)).digest()[:8]
            length, is_frozen = min(_BLOCK, self.end - start), not region.members
            block = Block(len(self.blocks), start, length, int.from_bytes(key, "little"), is_frozen)
            self.blocks.append(block)
            (self.blocks_on_gpu if region.device == self.gpu else self.blocks_on_host).append(block)


class Spans:
    """Says where the bytes of some of a commit's tensors are, for code that knows no strides."""

    def __init__(self, layout: Layout, numbers: list[int]) -> None:
        self._numbers, self._places = numbers, [layout.places[number] for number in numbers]
        self._sizes = [place.size for place in self._places]
        self._offsets = [place.offset for place in self._places]
        strides = (list(layout.forms[number][2]) for number in numbers)
        pairs = enumerate(zip(strides, self._places, strict=True))
        self._with_gaps = {index for index, (own, place) in pairs if own != place.stride}

    def of(self, tensors: list[Any]) -> tuple[list[Any], list[tuple[int, int, int]]]:
        """The tensors to hold on to, some of them copies, and their addresses, sizes, offsets."""
        found, odd = [tensors[number] for number in self._numbers], self._with_gaps
        if any(map(torch.Tensor.is_conj, found)) or any(map(torch.Tensor.is_neg, found)):
            odd = odd | {at for at, one in enumerate(found) if one.is_conj() or one.is_neg()}
        for index in odd:
            found[index] = self._places[index].empty(found[index].device).copy_(found[index])
        addresses = map(torch.Tensor.data_ptr, found)
        return found, list(zip(addresses, self._sizes, self._offsets, strict=True))


def gpu_of(forms: list[Form]) -> Any:
    """The one GPU whose copies overlap the next step, if any."""
    return next((form[3] for form in forms if form[3].type == "cuda"), None)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _paged(size: int) -> int:
    return round_up(size, mmap.PAGESIZE)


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
