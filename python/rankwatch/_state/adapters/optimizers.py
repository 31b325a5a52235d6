"""Makes an optimizer's `load_state_dict` exact, and keeps optimizers that change after State().

torch's own casts the state to each parameter's dtype, and puts new tensors in the place of those
that the script, or a CUDA graph, goes on using.
"""

import contextlib
import copyreg
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..serialize import tensors
from .given import Given


def is_stock(value: Any) -> bool:
    """False for a wrapper that is an Optimizer in name only, as Accelerate's is."""
    return isinstance(value, torch.optim.Optimizer) and "param_groups" in vars(value)


def parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def precision(given: Given) -> list[tuple[str, str]]:
    """If a new job has another, its optimizers must cast their state."""
    return sorted({(str(leaf.dtype), leaf.device.type) for leaf in given.leaves.values()})


def regroup(optimizer: Any, groups: list[list[Any]]) -> None:
    """Repeats the script's `add_param_group`. The settings come with the state."""
    del optimizer.param_groups[len(groups) :]
    while len(optimizer.param_groups) < len(groups):
        optimizer.param_groups.append({**optimizer.defaults, "params": []})
    for group, members in zip(optimizer.param_groups, groups, strict=True):
        group["params"][:] = members


def reduce(optimizer: Any, link: Callable[[Any], Any]) -> Any:
    """For one that was made after State(). Its own pickle would lose a subclass's attributes."""
    # A scheduler wraps `step` only to warn about the order of the calls.
    state = {name: value for name, value in vars(optimizer).items() if name != "step"}
    links = {id(parameter): link(parameter) for parameter in parameters(optimizer)}
    state["param_groups"] = [
        {**group, "params": [links[id(parameter)] for parameter in group["params"]]}
        for group in optimizer.param_groups
    ]
    state["state"] = optimizer.state.copy()
    state["state"].clear()
    state["state"].update({links.get(id(key), key): row for key, row in optimizer.state.items()})
    return copyreg.__newobj__, (type(optimizer),), state  # type: ignore[attr-defined]


@contextlib.contextmanager
def loading_in_place(given: Given, is_alike: bool) -> Iterator[None]:
    """Through hooks, which also reach an optimizer that another object loads."""
    with contextlib.ExitStack() as hooks:
        for entry in given.entries.values():
            optimizer: Any = entry.get() if entry.is_stateful else None
            if is_stock(optimizer) and "_optimizer_load_state_dict_pre_hooks" in vars(optimizer):
                load = _Load(given, is_alike)
                hooks.enter_context(optimizer.register_load_state_dict_pre_hook(load.before))
                hooks.enter_context(optimizer.register_load_state_dict_post_hook(load.after, True))
        yield


class _Load:
    def __init__(self, given: Given, is_alike: bool) -> None:
        self._given, self._is_alike = given, is_alike
        self._saved: Any = None
        self._state: Any = None
        self._groups: Any = None
        #: For the id of each of the script's objects, what has been put in it.
        self._sources: dict[int, Any] = {}
        self._results: dict[int, Any] = {}
        self._weights: set[int | None] = set()

    def before(self, optimizer: Any, saved: dict[str, Any]) -> None:
        self._saved, self._state, self._groups = saved, optimizer.state, optimizer.param_groups

    def after(self, optimizer: Any) -> None:
        members = parameters(optimizer)
        self._weights = set(map(tensors.storage, members)) - {None}
        self._sources, self._results = {}, {}
        numbers = [number for group in self._saved["param_groups"] for number in group["params"]]
        by_number = dict(zip(numbers, members, strict=True))
        saved = {by_number.get(key, key): row for key, row in self._saved["state"].items()}
        optimizer.state = self._merge(saved, optimizer.state, self._state)
        groups = zip(self._saved["param_groups"], optimizer.param_groups, self._groups, strict=True)
        for saved_group, loaded, own in groups:
            settings = {key: value for key, value in loaded.items() if key != "params"}
            self._merge(saved_group, settings, own).update(params=loaded["params"])
        optimizer.param_groups = self._groups
        self._saved = self._state = self._groups = None

    def _merge(self, saved: Any, loaded: Any, own: Any) -> Any:
        """`loaded` is what torch has made of `saved`, and `own` what was in its place."""
        if isinstance(loaded, torch.Tensor):
            return self._merge_tensor(saved, loaded, own)
        if isinstance(loaded, dict):
            source, before = (one if isinstance(one, dict) else {} for one in (saved, own))
            merged = {
                key: self._merge(source.get(key, item), item, before.get(key))
                for key, item in loaded.items()
            }
            if before is not own or self._sources.setdefault(id(own), saved) is not saved:
                own = loaded
            own.clear()
            own.update(merged)
            return own
        if type(loaded) in (list, tuple) and type(saved) is type(loaded):
            before = dict(enumerate(own)) if type(own) is type(loaded) else {}
            pairs = enumerate(zip(saved, loaded, strict=True)) if len(saved) == len(loaded) else ()
            items = [self._merge(*pair, before.get(number)) for number, pair in pairs]
            return type(loaded)(items or loaded)
        # torch takes a string, a deque or an array for something to cast item by item.
        return saved if self._is_alike or isinstance(saved, str) else loaded

    def _merge_tensor(self, saved: Any, loaded: Any, own: Any) -> Any:
        if not isinstance(saved, torch.Tensor):
            return loaded
        if id(saved) not in self._results:
            is_exact = self._is_alike or tensors.is_alike(saved, own)
            result = saved if is_exact and saved.shape == loaded.shape else loaded
            entry = self._given.entry(own) if isinstance(own, torch.Tensor) else None
            # One that the State holds elsewhere too may have been replaced here, so it is left
            # to the filling of the values.
            is_free = entry is None or entry.depth > 0
            if (
                is_free
                and tensors.is_alike(result, own)
                and tensors.storage(own) not in self._weights
                and self._sources.setdefault(id(own), saved) is saved
            ):
                tensors.write(result, own)
                result = own
            self._results[id(saved)] = result
        return self._results[id(saved)]
