"""Tells how this job's settings differ from those of the job that wrote a save."""

import contextlib
import dataclasses
import enum
import math
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

#: By name, as plain data.
Settings = dict[str, Any]

#: Says where training ends, as `T_max`, `num_training_steps` and `epochs` do.
_LIMIT = re.compile(
    r"(^|_)(max|total|num|n|train|training|decay)_(steps?|iters?|iterations|epochs?|updates)$"
    r"|^(t_max|steps|iters|iterations|epochs|t_initial)$"
)
_STEP_COUNT = re.compile(r"step|iter|epoch|milestone|warm|^t_0$")
_PER_RANK = re.compile(r"(^|_)lrs?($|_)|learning.rate|eta_min|batch|accumul|length")
#: Says what is logged, where output goes, or which job this is.
_INCIDENTAL = re.compile(
    r"(^|_)(log|logs|logging|logger|verbose|print|wandb|tensorboard|report|tqdm|debug|resume)($|_)"
    r"|(^|_)(out|output|save|ckpt|checkpoint|work|run|tmp|cache)_?(dir|path|folder|root)$"
    r"|(^|_)(uuid|time|timestamp|date|host|hostname|port|pid|device|gpu|workers|pin_memory)$"
    r"|(^|_)(run|job|exp|experiment)_(id|name)$|^(id|project|tags|t0|began|started(_at)?)$"
    r"|^((local_|global_|node_)?rank|world_size)$"
)
_SECRET = re.compile(r"token|secret|passw|key|credential|auth")
_LONGEST = 64
_MOST_FIELDS = 1024
_MOST_SHOWN = 12


class Change(NamedTuple):
    name: str
    then: Any
    now: Any

    def __str__(self) -> str:
        then, now = show(self.name, self.then), show(self.name, self.now)
        return f"{self.name} was {then} and is {now}"


def plain(value: Any, depth: int = 6) -> Any:
    """What JSON can hold, and is the same in each process. Other objects give their class."""
    if isinstance(value, enum.Enum):
        return plain(value.value, depth)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return "nan" if math.isnan(value) else float(value)
    if isinstance(value, str):
        return str(value)
    is_array = hasattr(type(value), "item") and hasattr(type(value), "shape")
    if is_array and value.shape in ((), (1,)) and not getattr(value, "is_meta", False):
        return plain(value.item(), 0)
    if depth and (fields := fields_of(value)) is not None:
        return {str(key): plain(item, depth - 1) for key, item in fields.items()}
    if depth and isinstance(value, set | frozenset):
        return sorted((plain(item, depth - 1) for item in value), key=repr)
    if depth and isinstance(value, list | tuple):
        return [plain(item, depth - 1) for item in value]
    if type(value).__name__ == "dtype":
        return str(value)
    return f"<{(value if isinstance(value, type | FunctionType) else type(value)).__name__}>"


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """What a dict, a dataclass or a namespace holds."""
    if isinstance(value, Mapping):
        # A config may work out its values, and fail at those that nobody was to read.
        with contextlib.suppress(Exception):
            return dict(value.items()) if len(value) <= _MOST_FIELDS else None
        return None
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if type(value).__name__.endswith("Namespace") else None


def plain_values(value: Any, path: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    """The numbers, strings and short lists of them among a State's values."""
    if _is_atom(value):
        yield path, plain(value)
    elif isinstance(value, list | tuple):
        if len(value) <= _LONGEST and all(map(_is_atom, value)):
            yield path, plain(value)
        else:
            yield path, f"<{len(value)} items>"
    elif depth and not hasattr(type(value), "state_dict"):
        for key, item in (fields_of(value) or {}).items():
            yield from plain_values(item, f"{path}.{key}" if path else str(key), depth - 1)


def _is_atom(value: Any) -> bool:
    return value is None or isinstance(value, str | numbers.Real | enum.Enum)


def changes(then: Settings, now: Settings) -> list[Change]:
    """A name that only one side has came or went with a library's version."""
    return [
        Change(name, then[name], now[name])
        for name in now
        if then.get(name, now[name]) != now[name]
    ]


def _last_word(name: str) -> str:
    return name.rpartition(".")[2].lower()


def is_limit(name: str) -> bool:
    word = _last_word(name)
    return name.endswith("(a limit)") or bool(_LIMIT.search(word) and "warm" not in word)


def is_incidental(name: str) -> bool:
    return any(_INCIDENTAL.search(word) for word in name.lower().split("."))


class Causes:
    """The changes of limits and of the world size, from which others may follow."""

    def __init__(self, changed: Iterable[Change], old_size: int, size: int) -> None:
        limits = [change for change in changed if is_limit(change.name)]
        stretches = {now / then for _, then, now in limits if _are_positive(then, now)}
        growth = size / old_size
        self._by_size = {growth, 1 / growth} - {1}
        self._by_steps = {a * b for a in {1, *stretches} for b in {1, *self._by_size}} - {1}

    def explain(self, change: Change) -> bool:
        return is_limit(change.name) or self.scale(change)

    def scale(self, change: Change) -> bool:
        """Whether the value has grown or shrunk in step with one of the causes."""
        return self._follows(_last_word(change.name), change.then, change.now)

    def _follows(self, word: str, then: Any, now: Any) -> bool:
        if then == now:
            return True
        if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
            return all(self._follows(word, *pair) for pair in zip(then, now, strict=True))
        if not _are_positive(then, now):
            return False
        if _PER_RANK.search(word):
            ratios = {*self._by_size, *map(math.sqrt, self._by_size)}
            rounding = 0.999 if isinstance(now, int) else now * 1e-6
            return any(abs(now - then * ratio) <= rounding for ratio in ratios)
        # Counts are rounded, and some are counted from 0.
        is_count = _STEP_COUNT.search(word)
        return bool(is_count) and any(abs(now - then * r) < 1 + r for r in self._by_steps)


def _are_positive(*values: Any) -> bool:
    return all(type(value) in (int, float) and 0 < value < math.inf for value in values)


def show(name: str, value: Any) -> str:
    if isinstance(value, str) and _SECRET.search(name.lower()):
        return "***"
    text = re.sub(r"(?<=://)[^/@\s]+@", "***@", repr(value))
    return text if len(text) <= 80 else f"{text[:77]}..."


def listing(items: Iterable[object]) -> str:
    texts = list(dict.fromkeys(map(str, items)))
    rest = [f"and {len(texts) - _MOST_SHOWN} more"] if len(texts) > _MOST_SHOWN else []
    return ", ".join(texts[:_MOST_SHOWN] + rest)
