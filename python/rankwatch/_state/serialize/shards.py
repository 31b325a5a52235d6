"""Describes a DTensor's shard as plain data, and makes a DTensor of it again."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..errors import MismatchError

_MOST_SPECS = 20_000


class Placing(NamedTuple):
    """Where a local tensor lies in the whole."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offsets: tuple[int, ...]
    placements: tuple[tuple[Any, ...], ...]
    mesh_names: tuple[str, ...] | None
    mesh_ranks: list[Any]

    @property
    def is_slice(self) -> bool:
        """False for a term of a sum that is yet to be reduced."""
        return all(placement[0] != "partial" for placement in self.placements)


class Placings:
    """Remembers placings, since working one out takes far longer than a commit may."""

    def __init__(self) -> None:
        self._by_value: dict[Any, tuple[Any, ...]] = {}
        #: Even comparing two specs is slow. Each is held here, so that its id stays its own.
        self._by_id: dict[int, tuple[Any, tuple[Any, ...]]] = {}

    def of(self, dtensor: Any) -> tuple[Any, ...]:
        spec = dtensor._spec
        if known := self._by_id.get(id(spec)):
            return known[1]
        if (placing := self._by_value.get(spec)) is None:
            shape, mesh, placements = tuple(dtensor.shape), spec.mesh, spec.placements
            offsets = local_box(shape, mesh, placements)[1]
            placing = (shape, dtensor.stride(), offsets, _encode(placements), *_describe(mesh))
            self._by_value[spec] = placing
        if len(self._by_id) >= _MOST_SPECS:
            self._by_id.clear()
        self._by_id[id(spec)] = (spec, placing)
        return placing


def dtensor_class() -> Any:
    """None unless the script has imported it, which is slow."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(value: object) -> bool:
    return isinstance(value, dtensor_class() or ())


def local_box(
    shape: tuple[int, ...], mesh: Any, placements: Any
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes and offsets of this rank's shard."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    sizes, offsets = compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(map(int, sizes)), tuple(map(int, offsets))


def join(local: Any, placing: Placing, mesh: Any, placements: Any) -> Any:
    from torch.distributed.tensor import DTensor

    whole = {"shape": torch.Size(placing.shape), "stride": placing.stride}
    return DTensor.from_local(local, mesh, placements, run_check=False, **whole)


class Meshes:
    """The meshes of the script's own DTensors."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        meshes = {
            id(tensor.device_mesh): tensor.device_mesh for tensor in tensors if is_dtensor(tensor)
        }
        self._meshes = [(mesh, _describe(mesh)) for mesh in meshes.values()]

    def __bool__(self) -> bool:
        return bool(self._meshes)

    def nearest(self, placing: Placing) -> Any:
        for mesh, described in self._meshes:
            if described == (placing.mesh_names, placing.mesh_ranks):
                return mesh
        for mesh, (names, _) in self._meshes:
            if names == placing.mesh_names and mesh.ndim == len(placing.placements):
                return mesh
        raise MismatchError(
            f"it has a DTensor of shape {list(placing.shape)} on a {len(placing.placements)}-D "
            "mesh, and nothing given to State is on such a mesh"
        )


def _describe(mesh: Any) -> tuple[tuple[str, ...] | None, list[Any]]:
    return tuple(mesh.mesh_dim_names) if mesh.mesh_dim_names else None, mesh.mesh.tolist()


def _encode(placements: Any) -> tuple[tuple[Any, ...], ...]:
    def encode(placement: Any) -> tuple[Any, ...]:
        if hasattr(placement, "split_factor"):
            return ("strided", placement.dim, int(placement.split_factor))
        if placement.is_shard():
            return ("shard", placement.dim)
        return ("replicate",) if placement.is_replicate() else ("partial", placement.reduce_op)

    return tuple(map(encode, placements))


def placements_of(placing: Placing) -> list[Any]:
    from torch.distributed.tensor import placement_types as types

    makers = {
        "strided": lambda dim, factor: types._StridedShard(dim, split_factor=factor),
        "shard": types.Shard,
        "replicate": types.Replicate,
        "partial": types.Partial,
    }
    return [makers[name](*arguments) for name, *arguments in placing.placements]
