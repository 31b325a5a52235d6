"""Reads a commit's pickles without the script's code, as the entries of a checkpoint.

An object of an unknown class becomes a placeholder that remembers how it was made, and that pickles
back into the real thing.
"""

import functools
import hashlib
import io
import pickle
import pkgutil
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ... import _format
from ..adapters.objects import Path, children, dotted, step
from ..memory.contents import Contents
from ..serialize import skeleton
from ..serialize.shards import Placing

DIGEST_LENGTH = 32
_KNOWN = {
    *(("collections", name) for name in ("OrderedDict", "defaultdict", "Counter")),
    *(("builtins", name) for name in ("set", "frozenset", "complex", "bytearray")),
}


@dataclass(eq=False)
class Reference:
    """Stands for one of the slot's tensors."""

    number: int
    placing: Placing | None = None


class Name(type):
    """Stands for a class or a function. Its `__qualname__` says which."""

    def __call__(cls, *arguments: Any) -> Any:
        return Placeholder.made_by(cls, arguments)


class Placeholder(metaclass=Name):
    recipe: tuple[Any, tuple[Any, ...]]
    items: list[Any]
    pairs: list[tuple[Any, Any]]
    state: Any = None
    saved: _format.Saved | None = None

    @staticmethod
    def made_by(maker: Any, arguments: tuple[Any, ...]) -> "Placeholder":
        made = object.__new__(Placeholder)
        made.recipe, made.items, made.pairs = (maker, arguments), [], []
        return made

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> "Placeholder":
        new = _name("copyreg", "__newobj_ex__")
        return Placeholder.made_by(new, (cls, arguments, keywords))

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder.made_by(self, arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)

    def __repr__(self) -> str:
        """The same on every rank, since it names the entries under such a key."""
        return f"{getattr(self.recipe[0], '__qualname__', '')}{self.recipe[1]}"

    def __reduce__(self) -> tuple[Any, ...]:
        return *self.recipe, self.state, iter(self.items), iter(self.pairs)


@functools.cache
def _name(module: str, name: str) -> Name:
    return Name("Placeholder", (Placeholder,), {"__qualname__": f"{module}:{name}"})


class PlaceholderUnpacker(skeleton.Unpacker):
    def find_class(self, module: str, name: str) -> Any:
        if module in _format.MODULES and name == "variable":
            return lambda data, *_: data
        if module in _format.MODULES or (module, name) in _KNOWN:
            return super().find_class(module, name)
        return _name(module, name)


class _References:
    def given(self, name: Path) -> str:
        return dotted(name)

    def tensor(self, number: int) -> Reference:
        return Reference(number)

    def shard(self, local: Any, placing: Placing) -> Any:
        return Reference(local, placing) if isinstance(local, int) else local


class Outline:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self._values, self._context = PlaceholderUnpacker(contents.pickles, _References()).read()
        self.notes: dict[str, Any] = self._context.get("notes", {})
        for made, saved in self._context["made"]:
            if isinstance(made, Placeholder):
                made.saved = saved

    def entries(self) -> Iterator[tuple[Path, Any]]:
        """The leaves, split as torch.distributed.checkpoint would split them."""
        yield from _leaves(self._values, (), ())
        for part in skeleton.PARTS:
            yield from _leaves(self._context[part], (f"_{part}",), ())


def _plain(value: Any) -> Any:
    """A stateful object that was pickled whole has the same keys as one that was not."""
    return value.saved or value if isinstance(value, Placeholder) else value


def _leaves(value: Any, path: Path, above: tuple[int, ...]) -> Iterator[tuple[Path, Any]]:
    value = _plain(value)
    if isinstance(value, _format.Saved):
        yield from _leaves(value.state, path, above)
    elif _is_split(value, above):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(child, (*path, step(value, key)), (*above, id(value)))
    else:
        yield path, value


def _is_split(value: Any, above: tuple[int, ...]) -> bool:
    if id(value) in above:
        return False
    inner = list(map(_plain, children(value).values()))
    if isinstance(value, tuple):
        # torch keeps a tuple whole, but a model or a shard in one could then not be resharded.
        return any(
            isinstance(child, _format.Saved) or getattr(child, "placing", None) for child in inner
        )
    return isinstance(value, dict) or any(
        isinstance(child, Reference | _format.Saved) or _is_split(child, (*above, id(value)))
        for child in inner
    )


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Name):
            return pkgutil.resolve_name, (value.__qualname__,)
        return NotImplemented


def serialize(leaf: Any, contents: Contents) -> bytes:
    """What `torch.load` turns into the script's own value."""

    class Writer(_Writer):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Reference):
                return contents.view(value.number).clone().__reduce_ex__(2)
            return super().reducer_override(value)

    module = types.SimpleNamespace(__name__="pickle", Pickler=Writer)
    buffer = io.BytesIO()
    torch.save(leaf, buffer, pickle_module=module)
    return buffer.getvalue()


def digest(leaf: Any, tensor_digests: list[str]) -> str:
    """Equal for equal values, though a set's order and the sharing of strings differ by rank."""
    strings: dict[str, str] = {}

    class Writer(_Writer):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, Reference):
                return tensor_digests[value.number]
            if isinstance(value, set | frozenset):
                return sorted(digest(member, tensor_digests) for member in value)
            return strings.setdefault(value, value) if type(value) is str else None

    buffer = io.BytesIO()
    Writer(buffer, protocol=5).dump(leaf)
    return hashlib.sha256(buffer.getbuffer()).hexdigest()[:DIGEST_LENGTH]
