"""Where tensors and NumPy arrays lie, and what they hold."""

import ctypes
import sys
from typing import Any, NamedTuple

#: How many places of an array's memory its sample is taken from.
_PLACES = 256


class Span(NamedTuple):
    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return max(self.start, other.start) < min(self.end, other.end)

    def covers(self, other: "Span") -> bool:
        return self.start <= other.start and other.end <= self.end


def kinds() -> tuple[type, ...]:
    found = (("torch", "Tensor"), ("numpy", "ndarray"))
    return tuple(
        filter(None, (getattr(sys.modules.get(module), name, None) for module, name in found))
    )


def is_tensor(array: object) -> bool:
    return isinstance(array, sys.modules["torch"].Tensor)


def pieces(array: Any) -> list[Any]:
    """The plain arrays that it consists of: a DTensor's shard, for one."""
    if is_tensor(array) and hasattr(array, "__tensor_flatten__"):
        inner = (getattr(array, name) for name in array.__tensor_flatten__()[0])
        return [piece for value in inner if is_tensor(value) for piece in pieces(value)]
    return [array]


def span(array: Any) -> Span | None:
    """None where it has no one range of memory, as a sparse tensor has not."""
    if is_tensor(array):
        try:
            start, width = array.data_ptr(), array.element_size()
            strides = [stride * width for stride in array.stride()]
        except RuntimeError:
            return None
    else:
        start, width, strides = array.__array_interface__["data"][0], array.itemsize, array.strides
    if 0 in array.shape:
        return Span(0, 0)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
    backwards = sum(reach for reach in reaches if reach < 0)
    return Span(start + backwards, start + sum(reaches) - backwards + width)


def _memory(where: Span) -> memoryview:
    # One type for all sizes, since ctypes is slow to make one.
    everything = (ctypes.c_char * (1 << 46)).from_address(where.start)
    return memoryview(everything).cast("B")[: where.end - where.start]


def sample(array: Any, where: Span) -> bytes:
    """All of a small array in host memory, and evenly spread words of a large one."""
    size = where.end - where.start
    is_small = size <= 8 * _PLACES
    if is_tensor(array):
        storage = array.untyped_storage()
        # FSDP frees the storage under a tensor. A mapped file, which cannot be resized, may hang.
        is_there = array.is_cpu and where.start and storage.nbytes() >= size
        if not is_there or not (storage.resizable() or size <= 1 << 20):
            return b""
    memory = _memory(where)
    if is_small:
        return memory.tobytes()
    # An odd step does not stay in one column.
    return memory[: size // 8 * 8].cast("Q")[:: size // 8 // _PLACES | 1].tobytes()


def content(array: Any, most: int | None = None) -> bytes:
    """The bytes of its elements, or of the first few, from whichever device."""
    flat = array.detach().reshape(-1)[:most] if is_tensor(array) else array.reshape(-1)[:most]
    if not is_tensor(flat):
        return bytes(flat.tobytes())
    flat = flat.cpu().resolve_conj().resolve_neg().contiguous()
    return _memory(Span(flat.data_ptr(), flat.data_ptr() + flat.nbytes)).tobytes()


def outline(array: Any) -> tuple[Any, ...]:
    """The same for an array and its copies, be they tensors or NumPy's."""
    return tuple(array.shape), str(array.dtype).removeprefix("torch.")
