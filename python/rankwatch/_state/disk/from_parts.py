"""Loads a commit from its ranks' parts, and cuts its shards anew where this job needs others."""

import functools
import pickle
from typing import Any, Protocol

import torch

from ..._util.warn import warn_once
from ..errors import MismatchError, one_line
from ..serialize import shards
from ..serialize.skeleton import Unpacker
from ..values import resume
from ..values.resize import Resizer
from . import catalog


class Reader(Protocol):
    """A save, or a commit in the hosts' memory. It checks whatever it returns."""

    #: What messages call it.
    name: str
    world_size: int

    def part(self, rank: int) -> catalog.Part: ...

    def record(self, rank: int, digest: str) -> bytes: ...

    def tensor(self, rank: int, digest: str) -> Any: ...

    def crop(self, rank: int, digest: str, box: tuple[slice, ...]) -> Any:
        """That much of the tensor, which is not empty."""


class Unpacked:
    """All that this rank needs has been read, and the script's values are still as they were."""

    def __init__(self, reader: Reader, values: dict[str, Any], rank: int, world_size: int) -> None:
        self._reader, self._world_size = reader, world_size
        self._live = resume.Live(values)
        self._source = source = _Source(reader, rank, world_size, self._live)
        unpacker = Unpacker(reader.record(source.rank, source.part["pickles"]), source)
        try:
            self._saved, self.context = unpacker.read()
        except (ImportError, AttributeError, pickle.UnpicklingError) as error:
            raise MismatchError(f"it needs code that is not here ({one_line(error)})") from error
        items = source.items.values() if source.is_resized else ()
        self._differing = [item.path for item in items if not item.is_common]

    def load(self, review: resume.Review) -> None:
        live, saved, context = self._live, self._saved, self.context
        resume.check_keywords(live.values, saved, context)
        review(saved, context)
        if not self._source.is_resized:
            resume.apply(live, saved, context, self._source.devices)
            return
        resizer = Resizer(self._differing)
        resizer.choose_all(live, saved, context)
        resume.load_values(live, saved, context)
        afresh = ", ".join([*resizer.afresh, "the random generators"])
        warn_once(
            f"{self._reader.name} is from {self._reader.world_size} ranks, and this job has "
            f"{self._world_size}. What belongs to one rank starts afresh: {afresh}."
        )


class _Source:
    """The tensors of one rank's part, with shards cut anew where this job places them otherwise."""

    def __init__(self, reader: Reader, rank: int, world_size: int, live: resume.Live) -> None:
        self.is_resized = reader.world_size != world_size
        self.rank = 0 if self.is_resized else rank
        self.part = reader.part(self.rank)
        self.devices: set[Any] = set()
        self._reader, self._live = reader, live
        entries = self.part["entries"].items()
        self._keys = {entry["tensor"]: key for key, entry in entries if "tensor" in entry}

    @functools.cached_property
    def items(self) -> dict[str, catalog.Item]:
        return dict(
            catalog.items(
                [self._reader.part(saved_rank) for saved_rank in range(self._reader.world_size)]
            )
        )

    def given(self, name: tuple[Any, ...]) -> Any:
        return self._live.linked(name)

    def tensor(self, number: int) -> Any:
        return self._move(self._reader.tensor(self.rank, self.part["tensors"][number][0]), number)

    def _move(self, tensor: Any, number: int) -> Any:
        tensor = tensor.to(self._live.device_like(self.part["tensors"][number][1]))
        self.devices.add(tensor.device)
        return tensor

    def shard(self, local: Any, placing: shards.Placing) -> Any:
        key = self._keys.get(local) if isinstance(local, int) else None
        model = self._model(key, placing)
        if model is not None and not shards.is_dtensor(model):
            mesh, placements, box = None, None, (placing.shape, (0,) * len(placing.shape))
        else:
            mesh = self._live.meshes.nearest(placing) if model is None else model.device_mesh
            placements = shards.placements_of(placing) if model is None else model.placements
            box = shards.local_box(placing.shape, mesh, placements)

        own = self.tensor(local) if key is None and isinstance(local, int) else local
        sizes = own.shape if key is None else self.part["entries"][key]["sizes"]
        if box == (tuple(sizes), placing.offsets):
            own = own if key is None else self.tensor(local)
        elif key is not None and self.items[key].is_sharded:
            own = self._move(self._cut(self.items[key], *box), local)
        elif self.is_resized:
            return None  # It differed between the ranks, so the Resizer drops it or refuses.
        else:
            raise MismatchError(
                f"{key or 'a DTensor'} is sharded in another way, and cannot be cut anew"
            )
        return own if mesh is None else shards.join(own, placing, mesh, placements)

    def _model(self, key: str | None, placing: shards.Placing) -> Any:
        """The live tensor that shows how to place this one: itself, or its parameter."""
        if key is None or not placing.is_slice:
            return None
        path = tuple(self.part["entries"][key]["path"])
        model = self._live.tensor_at(path)
        if model is None or tuple(model.shape) != placing.shape:
            return None
        # A plain placeholder does not mean that the job has stopped sharding.
        return model if shards.is_dtensor(model) or not self._live.meshes else None

    def _cut(self, item: catalog.Item, sizes: tuple[int, ...], offsets: tuple[int, ...]) -> Any:
        result = torch.empty(sizes, dtype=getattr(torch, item.pieces[0][1]["dtype"]), device="cpu")
        for rank, entry in item.pieces if result.numel() else []:
            into, out_of = [], []
            for size, offset, its_size, its_offset in zip(
                sizes, offsets, entry["sizes"], entry["offsets"], strict=True
            ):
                start, end = max(offset, its_offset), min(offset + size, its_offset + its_size)
                into.append(slice(start - offset, end - offset))
                out_of.append(slice(start - its_offset, end - its_offset))
            if all(span.start < span.stop for span in into):
                result[tuple(into)] = self._reader.crop(rank, entry["digest"], tuple(out_of))
        return result
