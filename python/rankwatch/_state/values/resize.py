"""Decides what a job of another size takes from rank 0's values."""

from typing import Any

import torch

from ..._format import Saved
from ..adapters import flat, generators, loaders
from ..adapters.objects import Path, children, dotted, step
from ..adapters.wrappers import uncompiled
from ..errors import MismatchError
from .refill import AFRESH
from .resume import Live

_FLAT = {flat.WEIGHTS, flat.OPTIMIZER}


class Resizer:
    def __init__(self, differing: list[Path]) -> None:
        """`differing` leads to each entry that was neither sharded nor the same on all ranks."""
        self.afresh: list[str] = []
        self._differing = set(differing)
        #: For each path that leads towards one of them, the next steps.
        self._below: dict[Path, set[str | int]] = {}
        for path in differing:
            for length in range(len(path)):
                self._below.setdefault(path[:length], set()).add(path[length])

    def choose_all(self, live: Live, saved: dict[str, Any], context: dict[str, Any]) -> None:
        """Changes the commit's values and its context."""
        for name, value in saved.items():
            saved[name] = self.choose(value, live.values.get(name), (name,))
        homes = {id(value): name for value, name in context.get("homes", ())}
        for key, value in list(context["objects"].items()):
            own = live.given.find(homes[id(value)])
            if self.choose(value, own, ("_objects", key)) is AFRESH:
                del context["objects"][key]
        for key in self._below.get(("_parameters",), ()):
            self._drop((key,))
            del context["parameters"][key]
        if ("_gradients",) in self._below:
            self.afresh.append("the pending gradients")
            context["gradients"] = {}
        for record in context["modules"].values():
            # A module may have worked these out from its rank.
            record.pop("buffers", None)

    def choose(self, saved: Any, live: Any, path: Path, above: tuple[int, ...] = ()) -> Any:
        """`saved`, with `AFRESH` in the place of what belongs to one rank."""
        below = self._below.get(path, set())
        differs = bool(below) or path in self._differing
        if isinstance(saved, Saved) and {saved.kind, type(live).__name__} & _FLAT:
            raise MismatchError(
                f"{dotted(path)} is sharded by FSDP1 or DeepSpeed ZeRO, so it cannot be resharded "
                "for another world size"
            )
        if isinstance(saved, Saved) and isinstance(live, torch.nn.Module):
            self._check_module(live, path, below)
            return saved
        if isinstance(saved, torch.nn.Module):
            self._check_module(saved, path, below)
            return saved
        # Equal positions on all ranks still mean other samples once the data is split anew.
        is_position = loaders.is_loader(live) or isinstance(
            live, torch.utils.data.DataLoader | torch.utils.data.Sampler | torch.utils.data.Dataset
        )
        if (is_position and isinstance(saved, Saved)) or generators.is_generator(saved):
            return self._drop(path)
        if id(saved) not in above and (pairs := _pairs(saved, live)):
            steps = {step(saved, key) for key in pairs}
            if path not in self._differing and below <= steps:
                chosen = {
                    key: self.choose(*pair, (*path, step(saved, key)), (*above, id(saved)))
                    for key, pair in pairs.items()
                }
                return _with(saved, chosen)
        return self._drop(path) if differs else saved

    def _drop(self, path: Path) -> Any:
        self.afresh.append(dotted(path))
        return AFRESH

    def _check_module(self, module: Any, path: Path, below: set[str | int]) -> None:
        own = {uncompiled(key): item for key, item in module.state_dict(keep_vars=True).items()}
        trained = [
            inner
            for inner in map(uncompiled, map(str, below))
            if inner not in own or isinstance(own[inner], torch.nn.Parameter)
        ]
        if trained or path in self._differing:
            where = dotted((*path, *sorted(trained)[:1]))
            raise MismatchError(
                f"{where} differed between its ranks and is not a DTensor, so it cannot be "
                "resharded for another world size"
            )


def _pairs(saved: Any, live: Any) -> dict[Any, tuple[Any, Any]]:
    """The saved and the live value under each key that both containers have."""
    if isinstance(saved, dict) and isinstance(live, dict):
        return {key: (value, live[key]) for key, value in saved.items() if key in live}
    if isinstance(saved, list | tuple) and isinstance(live, list | tuple) and children(saved):
        return dict(enumerate(zip(saved, live, strict=False)))
    return {}


def _with(saved: Any, chosen: dict[Any, Any]) -> Any:
    if all(saved[key] is value for key, value in chosen.items()):
        return saved
    if isinstance(saved, tuple):
        return tuple(chosen.get(number, item) for number, item in enumerate(saved))
    for key, item in chosen.items():
        saved[key] = item
    return saved
