"""Puts the ranks' parts of a value together into the one that a single process would hold."""

import collections
from typing import Any

import torch

from ..._state.disk.records import Reader
from ..._state.errors import StateError
from .names import Weights
from .part import Call, NotFoundError, Part, Piece


class _DiffersError(Exception):
    """Its argument says where."""


def read(reader: Reader, keyword: str) -> tuple[Any, list[str]]:
    """The value, and what to warn of if it is used."""
    gatherer, warnings = _Gatherer(reader), list[str]()
    try:
        whole = gatherer.merge(_parts(reader, keyword, warnings), keyword)
    except _DiffersError as error:
        raise StateError(
            f"{error} differs between the ranks of {reader.save}, and is neither a buffer nor the "
            "shards of one DTensor, so there is no one value to write. Each rank's own can be read "
            "with torch.distributed.checkpoint."
        ) from None
    except RecursionError:
        raise StateError(
            f"{keyword} contains itself. Export its parts, as in KEYWORD.PART."
        ) from None
    if gatherer.uneven:
        first, *others = gatherer.uneven
        more = f" and {len(others)} more" if others else ""
        warnings.append(
            f"buffers differ between the ranks, and the first rank's are used: {first}{more}"
        )
    return whole, list(dict.fromkeys(warnings))


def _parts(reader: Reader, keyword: str, warnings: list[str]) -> list[Any]:
    """Of the ranks that have the value."""
    parts, absences = [], []
    for rank in range(reader.world_size):
        try:
            parts.append(Part(reader, rank, warnings).value(keyword))
        except NotFoundError as error:
            absences.append(str(error))
    if not parts:
        raise StateError(f"{keyword} is not in the save {reader.save}: {absences[0]}")
    return parts


class _Gatherer:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        #: The buffers that differ between the ranks.
        self.uneven: list[str] = []
        #: By the pieces that each is made of, so that tied weights stay one tensor.
        self._tensors: dict[tuple[Any, ...], Any] = {}

    def merge(self, parts: list[Any], where: str) -> Any:
        if any(isinstance(part, Weights) for part in parts):
            # Some scripts keep averaged weights on one rank only.
            parts = [part for part in parts if part is not None]
        first = parts[0]
        if any(type(part) is not type(first) for part in parts):
            raise _DiffersError(where)
        if isinstance(first, Weights):
            return self._merge_weights(parts, where)
        if isinstance(first, Piece):
            origin = tuple((part.rank, part.number, part.placing is None) for part in parts)
            if origin not in self._tensors:
                self._tensors[origin] = self._merge_tensor(parts, where)
            return self._tensors[origin]
        if isinstance(first, Call):
            return first.maker(*self.merge([part.arguments for part in parts], where))
        if isinstance(first, dict) and all(part.keys() == first.keys() for part in parts):
            items = {
                key: self.merge([part[key] for part in parts], f"{where}.{key}") for key in first
            }
            return type(first)(items)
        if isinstance(first, list | tuple) and all(len(part) == len(first) for part in parts):
            columns = enumerate(zip(*parts, strict=True))
            return type(first)(self.merge(list(column), f"{where}.{n}") for n, column in columns)
        # A NaN is not equal to itself.
        if any(part != first and repr(part) != repr(first) for part in parts):
            raise _DiffersError(where)
        return first

    def _merge_weights(self, parts: list[Weights], where: str) -> Any:
        """Each stage of a pipeline has keys of its own."""
        whole: Any = collections.OrderedDict()
        for part in parts:
            for key in (key for key in part if key not in whole):
                held = [other[key] for other in parts if key in other]
                try:
                    whole[key] = self.merge(held, f"{where}.{key}")
                except _DiffersError:
                    if key not in part.buffers:
                        raise
                    whole[key] = self.merge(held[:1], f"{where}.{key}")
                    self.uneven.append(f"{where}.{key}")
            if metadata := getattr(part, "_metadata", None):
                whole._metadata = metadata | getattr(whole, "_metadata", {})
        return whole

    def _merge_tensor(self, pieces: list[Piece], where: str) -> Any:
        placings = [piece.placing for piece in pieces if piece.placing is not None]
        if not placings and len({piece.digest for piece in pieces}) == 1:
            return self._reader.tensor(pieces[0].rank, pieces[0].digest)
        if len(placings) < len(pieces) or len({placing.shape for placing in placings}) > 1:
            raise _DiffersError(where)
        if not all(placing.is_slice for placing in placings):
            raise StateError(f"{where} is a DTensor that is yet to be reduced over its ranks.")
        # Replicas are read once. Those that differ show as shards that overlap.
        shards = {
            (placing.offsets, piece.digest): piece.rank
            for piece, placing in zip(pieces, placings, strict=True)
        }
        whole, is_filled = None, torch.zeros(placings[0].shape, dtype=torch.bool)
        for (offsets, digest), rank in shards.items():
            shard = self._reader.tensor(rank, digest)
            whole = shard.new_empty(is_filled.shape) if whole is None else whole
            if shard.numel():
                spans = zip(offsets, shard.shape, strict=False)
                box = tuple(slice(offset, offset + size) for offset, size in spans)
                fits = (shard.shape, shard.dtype) == (is_filled[box].shape, whole.dtype)
                if not fits or is_filled[box].any():
                    raise _DiffersError(where)
                whole[box], is_filled[box] = shard, True
        if not is_filled.all():
            raise _DiffersError(where)
        return whole
