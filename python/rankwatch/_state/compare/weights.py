"""Tells whether two jobs started from the same weights, without keeping those."""

import enum
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..adapters import flat
from ..adapters.flat_weights import FlatWeights
from ..adapters.wrappers import uncompiled

#: For each tensor: its shape, the sum of its bits, and a few of its numbers.
Prints = dict[str, list[Any]]

_SAMPLES = 24
#: Summing widens a chunk to 64 bits, on a GPU that may have little room.
_CHUNK = 1 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Likeness(enum.Enum):
    SAME = enum.auto()
    #: Other numbers of the same kind, as another seed gives.
    REDRAWN = enum.auto()
    OTHER = enum.auto()


def is_seeded() -> bool:
    """torch seeds itself with 53 bits or more, and scripts choose smaller numbers."""
    return int(torch.initial_seed()) < 1 << 32


def find(values: dict[str, Any], optimizers: Iterable[Any]) -> dict[str, Any]:
    """The parameters, and the other floating-point tensors that were given directly."""
    found = {id(tensor): (path, tensor) for path, tensor in _walk(values, "", 4)}
    trained = (p for one in optimizers for group in one.param_groups for p in group["params"])
    for number, parameter in enumerate(trained):
        # Such a shard may mix drawn weights with constant ones, and the model has its numbers.
        if not flat.is_shard(parameter):
            found.setdefault(id(parameter), (f"parameter {number}", parameter))
    return dict(found.values())


def _walk(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.nn.Module):
        yield from ((f"{path}.{name}", tensor) for name, tensor in value.named_parameters())
    elif isinstance(value, FlatWeights):
        yield from ((f"{path}.{name}", tensor) for name, tensor in value.shards().items())
    elif isinstance(value, torch.Tensor):
        if value.is_floating_point():
            yield path, value
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= 10_000:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, f"{path}.{key}" if path else str(key), depth - 1)


def take(tensors: dict[str, Any]) -> Prints:
    fingerprints = {}
    for path, tensor in tensors.items():
        local = getattr(tensor, "_local_tensor", tensor)
        if is_readable(local) and not local.is_complex():
            row = local.detach().reshape(-1)
            samples = row[:: max(len(row) // _SAMPLES, 1)][:_SAMPLES].float().nan_to_num(0, 0, 0)
            fingerprints[path] = [list(local.shape), checksum(row), samples.tolist()]
    return fingerprints


def is_readable(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and tensor.numel() > 0
        and tensor.untyped_storage().size() > 0
    )


def checksum(row: Any) -> int:
    """A sum of integers is the same on any device, and in any order."""
    bits = row.contiguous().view(_INTEGERS.get(row.element_size(), torch.int32))
    return int(sum(chunk.sum(dtype=torch.int64) for chunk in bits.split(_CHUNK)))


def compare(then: Prints, now: Prints) -> tuple[Likeness, str]:
    """Also names a tensor that differs. Shards of another shape say nothing."""
    then, now = ({uncompiled(path): side[path] for path in side} for side in (then, now))
    pairs = {path: (then[path], new) for path, new in now.items() if path in then}
    differing = {path: (a[2], b[2]) for path, (a, b) in pairs.items() if a[0] == b[0] and a != b}
    for path, samples in differing.items():
        if not _could_be_redrawn(*samples):
            return Likeness.OTHER, path
    return (Likeness.REDRAWN, next(iter(differing))) if differing else (Likeness.SAME, "")


def _could_be_redrawn(then: list[float], now: list[float]) -> bool:
    """The bounds are so wide that chance does not break them in thousands of tensors."""
    if then == now:  # The rest differs, as when rows for new tokens were drawn.
        return True
    for samples in (then, now):
        is_constant = len(set(samples)) == 1
        if is_constant and (len(samples) > 3 or samples[0] == round(samples[0])):
            return False
    if len(now) < _SAMPLES:
        return True
    ratio = statistics.pstdev(then) / statistics.pstdev(now)
    is_kept = sum(a == b for a, b in zip(then, now, strict=True)) > _SAMPLES // 2
    return is_kept or (1 / 5 < ratio < 5 and statistics.correlation(then, now) < 0.95)
