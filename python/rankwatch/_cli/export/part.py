"""Reads one rank's part of a value without the script's code, and without its tensors yet."""

import collections
import math
from typing import Any, NamedTuple

import torch

from ..._format import Saved
from ..._state.adapters import flat, wrappers
from ..._state.adapters.objects import Path
from ..._state.disk.outline import Name, Placeholder, PlaceholderUnpacker
from ..._state.disk.records import Reader
from ..._state.errors import StateError
from ..._state.serialize.shards import Placing
from . import names

#: A default `torch.load` calls these too.
_MAKERS = {
    "torch:Size": torch.Size,
    "torch:device": torch.device,
    "torch._utils:_rebuild_sparse_tensor": torch._utils._rebuild_sparse_tensor,
    "torch.serialization:_get_layout": torch.serialization._get_layout,
}
_MOST_SHOWN = 30


class Piece(NamedTuple):
    """Stands for one rank's tensor, or for its shard of a DTensor."""

    rank: int
    number: int
    digest: str
    placing: Placing | None


class Call(NamedTuple):
    """Stands for one of torch's values that a function makes."""

    maker: Any
    arguments: tuple[Any, ...]


class _Link(NamedTuple):
    name: Path


class NotFoundError(StateError):
    """Other ranks may have the value."""


class Part:
    def __init__(self, reader: Reader, rank: int, warnings: list[str]) -> None:
        self._rank, self._warnings = rank, warnings
        self._index = reader.part(rank)
        self._is_format_1 = reader.manifest["format"] == 1
        pickles = reader.record(rank, self._index["pickles"])
        self._values, context = PlaceholderUnpacker(pickles, self).read()
        #: The state of each object that was made after State(), and so was pickled whole.
        self._made = {id(made): saved for made, saved in context["made"]}
        homes = context.get("homes", ())
        self._homes = {name: saved for saved, name in homes if isinstance(saved, Saved)}
        records = context["modules"]
        self._records = {
            id(self._homes[name]): records[name] for name in records & self._homes.keys()
        }
        layouts = (record.get("layout") for record in records.values())
        self._layouts: list[wrappers.Layout] = [layout for layout in layouts if layout]

    def tensor(self, number: int, placing: Placing | None = None) -> Piece:
        return Piece(self._rank, number, self._index["tensors"][number][0], placing)

    def shard(self, local: Any, placing: Placing) -> Any:
        return self.tensor(local, placing) if isinstance(local, int) else _Unreadable(local)

    def given(self, name: Path) -> _Link:
        return _Link(name)

    def value(self, keyword: str) -> Any:
        """Dots in the keyword lead into containers."""
        value, steps = self._values, keyword.split(".")
        for depth, step in enumerate(steps):
            inside = self._inside(value)
            if step not in inside:
                where = ".".join(steps[:depth])
                found = f"{where} has no part {step}" if depth else f"it has no keyword {step}"
                raise NotFoundError(found + _choices(inside))
            value = inside[step]
        return self._plain(value, keyword)

    def _follow(self, value: Any) -> Any:
        if isinstance(value, _Link):
            return self._homes.get(value.name, value)
        return self._made.get(id(value), value)

    def _inside(self, value: Any) -> dict[str, Any]:
        value = self._follow(value)
        if isinstance(value, Saved) and value.kind == flat.WEIGHTS:
            return _shaped(value.state)
        if isinstance(value, Saved | Placeholder):
            value = value.state
        if type(value) in (list, tuple):
            value = dict(enumerate(value))
        return {str(key): item for key, item in value.items()} if isinstance(value, dict) else {}

    def _plain(self, value: Any, where: str) -> Any:
        """Containers of plain values, `Piece`s and `Call`s."""
        is_made = id(value) in self._made
        value, owner = self._follow(value), None
        if isinstance(value, Saved) and value.kind == flat.WEIGHTS:
            weights = names.Weights(self._plain(_shaped(value.state), where))
            weights.buffers = set(value.state["buffers"])
            return weights
        if isinstance(value, Saved):
            value, owner = value.state, value
        if isinstance(value, dict):
            items = {key: self._plain(item, f"{where}.{key}") for key, item in value.items()}
            if layout := self._layout(value, owner, is_made):
                return names.unwrapped(items, getattr(value, "_metadata", None), layout)
            return collections.Counter(items) if isinstance(value, collections.Counter) else items
        if type(value) in (list, tuple):
            return type(value)(self._plain(item, f"{where}.{n}") for n, item in enumerate(value))
        if isinstance(value, Placeholder) and _name(value) in _MAKERS:
            return Call(_MAKERS[_name(value)], self._plain(value.recipe[1], where))
        if isinstance(value, Name):
            module, _, name = value.__qualname__.partition(":")
            if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
        if isinstance(value, Placeholder | Name | _Link | _Unreadable):
            raise StateError(
                f"{where} needs {_name(value).replace(':', '.')}, which neither safetensors nor a "
                "default torch.load reads. Export other parts, as in KEYWORD.PART"
                + _choices(self._inside(value))
            )
        return value

    def _layout(
        self, state: dict[Any, Any], owner: Saved | None, is_made: bool
    ) -> wrappers.Layout | None:
        """None for a dict that does not come from a module."""
        if not all(isinstance(key, str) for key in state):
            return None
        kind, record = owner.kind if owner else "", self._records.get(id(owner))
        if record is not None:
            return record.get("layout") or names.early_layout(kind, state, list(record["synced"]))
        fitting = [
            layout
            for layout in self._layouts
            if names.fits(layout, state) and (not is_made or layout["kind"] == kind)
        ]
        if fitting and all(layout["parallel"] == fitting[0]["parallel"] for layout in fitting):
            return fitting[0]
        if not hasattr(state, "_metadata") and not any(wrappers.COMPILED in key for key in state):
            return None
        inner = f"{wrappers.COMPILED}."
        if self._is_format_1 and all(key.startswith(f"{inner}module.") for key in state):
            self._warnings.append(
                "the save is too old to say which class torch.compile has wrapped. Its keys all go "
                "on with `module.`, so it is taken for a DistributedDataParallel."
            )
            return names.early_layout(kind, state, [inner])
        return names.early_layout(kind, state, [])


def _shaped(state: dict[str, Any]) -> dict[str, Any]:
    """Under FSDP1 and ZeRO stage 3, each rank holds one run of a parameter's memory."""
    held = dict(state["held"])
    for key, (shape, stride, start) in state["places"].items():
        placing = Placing((math.prod(shape),), (1,), (start,), (), None, [])
        held[key] = Call(torch.as_strided, (held[key]._replace(placing=placing), shape, stride))
    return held


class _Unreadable(NamedTuple):
    """A shard whose class pickles itself."""

    local: Any


def _name(value: Any) -> str:
    """Of the class or function that would make the value."""
    if isinstance(value, _Unreadable):
        return _name(value.local)
    if isinstance(value, Placeholder):
        maker, arguments = value.recipe
        is_generic = _name(maker).startswith(("copyreg:", "torch._tensor:_rebuild_from_type"))
        classes = [argument for argument in arguments if isinstance(argument, Name)]
        return _name(classes[-1] if is_generic and classes else maker)
    return value.__qualname__ if isinstance(value, Name) else "one of the script's own objects"


def _choices(inside: dict[str, Any]) -> str:
    shown = [*inside][:_MOST_SHOWN] + ["..."] * (len(inside) > _MOST_SHOWN)
    return f". Choose from: {', '.join(shown)}" if shown else "."
