"""Fits a commit to a script that applies `torch.compile` to other modules than its writer did.

The wrapper adds a step to the name of everything in it. So the names in the commit are changed to
this script's, before anything is loaded.
"""

import collections
import copy
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch

from ..._format import Saved
from ..adapters import optimizers
from ..adapters.given import Entry, Given
from ..adapters.objects import ATOMS, Path, children, dotted, is_stateful
from ..adapters.wrappers import COMPILED, uncompiled


def adapt(
    given: Given, values: dict[str, Any], saved: dict[str, Any], context: dict[str, Any]
) -> None:
    """Changes the commit's values and its context."""
    if _is_wrapped_alike(given, context["modules"]):
        return
    _rename_context(given, context)
    homes = {id(value): given.find(name) for value, name in context.get("homes", ())}
    _part_aliases(values, saved, context, homes)
    renamer = _Renamer(given, homes)
    renamer.visit(saved, values)
    renamer.visit(context["objects"], None)


def _is_wrapped_alike(given: Given, records: dict[Path, Any]) -> bool:
    """False also for an early save, which does not say."""
    return records.keys() == given.baselines.keys() and all(
        (layout := records[name].get("layout")) is not None
        and baseline.forms.keys() <= {*layout["parameters"], *layout["buffers"]}
        for name, baseline in given.baselines.items()
    )


def locate(given: Given, name: Path) -> Entry | None:
    """The script's object of this name, with or without the wrappers."""
    if (entry := given.entry_at(name)) is not None:
        return entry
    return _descend(given.entry_at(()), uncompiled(dotted(name)).split("."))


def _descend(entry: Entry | None, steps: list[str]) -> Entry | None:
    if entry is None or not steps:
        return entry
    while COMPILED in entry.below:
        entry = entry.below[COMPILED]
    for key, child in entry.below.items():
        # A dict's key may have dots in it.
        own = uncompiled(str(key)).split(".")
        if steps[: len(own)] == own and (found := _descend(child, steps[len(own) :])):
            return found
    return None


def _rename_context(given: Given, context: dict[str, Any]) -> None:
    keys = {id(leaf): key for key, leaf in given.leaves.items()}

    def name_now(name: Path) -> Path:
        return entry.name if (entry := locate(given, name)) else name

    def key_now(key: str) -> str:
        if key in given.leaves:
            return key
        if entry := locate(given, (key,)):
            return keys.get(id(entry.get()), key)
        # FSDP2's unreduced gradients have a word after their parameter's key.
        parameter, space, stage = key.rpartition(" ")
        return f"{key_now(parameter)} {stage}" if space else key

    @functools.cache
    def names_in(name: Path) -> _Names:
        baseline = given.baselines.get(name_now(name))
        return _Names(baseline.training if baseline else ())

    for part in context.keys() & {"parameters", "gradients"}:
        context[part] = {key_now(key): item for key, item in context[part].items()}
    for name, record in context["modules"].items():
        own = names_in(name)
        for part in record.keys() & {"training", "requires_grad", "forms", "buffers", "synced"}:
            record[part] = {own.spell(key): item for key, item in record[part].items()}
        record["removed"] = list(map(own.spell, record.get("removed", ())))
    context["modules"] = {name_now(name): record for name, record in context["modules"].items()}
    if "spent" in context:
        context["spent"] = list(map(key_now, context["spent"]))
        for key, owner in context["owners"].items():
            if isinstance(owner, tuple):
                context["owners"][key] = name_now(owner[0]), names_in(owner[0]).spell(owner[1])
    if "homes" in context:
        context["homes"] = [(value, name_now(name)) for value, name in context["homes"]]
        context["vacant"] = list(map(name_now, context["vacant"]))
        context["views"] = [
            (view, base if isinstance(base, int) else name_now(base), *rest)
            for view, base, *rest in context["views"]
        ]


def _part_aliases(
    values: dict[str, Any], saved: dict[str, Any], context: dict[str, Any], homes: dict[int, Any]
) -> None:
    """Two keywords for one module may now be its wrapper and itself, and must stay so."""
    for keyword, value in saved.items():
        own, home = values.get(keyword), homes.get(id(value))
        if isinstance(value, Saved) and own is not home and _inner(own) is _inner(home):
            saved[keyword] = dataclasses.replace(value, state=copy.copy(value.state))
            context["homes"].append((saved[keyword], (keyword,)))


def _inner(value: Any) -> Any:
    return value._modules.get(COMPILED, value) if isinstance(value, torch.nn.Module) else value


class _Names:
    """How the script spells the names in one module, given the prefixes of its parts."""

    def __init__(self, prefixes: Iterable[str]) -> None:
        # A wrapper comes before its module, whose prefix therefore wins.
        self._prefixes = {uncompiled(prefix): prefix for prefix in prefixes}

    def spell(self, name: str) -> str:
        prefix = plain = uncompiled(name)
        while prefix and prefix not in self._prefixes:
            prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
        return self._prefixes[prefix] + plain[len(prefix) :] if prefix in self._prefixes else name


class _Renamer:
    """Gives each saved dict the keys of the script's dict in its place, which may be a state."""

    def __init__(self, given: Given, homes: dict[int, Any]) -> None:
        self._given, self._homes = given, homes
        self._visited: set[int] = set()

    def visit(self, saved: Any, live: Any) -> None:
        if type(saved) in ATOMS or id(saved) in self._visited:
            return
        self._visited.add(id(saved))
        if (home := self._homes.get(id(saved))) is not None:
            live = home
        if isinstance(saved, Saved):
            if optimizers.is_stock(live):
                _rename_groups(saved.state, live)
            elif is_stateful(live) and _leads_to_module(self._given.entry(live), 3):
                self.visit(saved.state, _own_state(live))
            return
        if isinstance(saved, dict) and isinstance(live, dict):
            _rename_keys(saved, live)
        inside = children(live)
        for key, child in children(saved).items():
            self.visit(child, inside.get(key))


def _leads_to_module(entry: Entry | None, depth: int) -> bool:
    """Other objects are not asked for their state, which would start a loader."""
    if entry is None or not depth:
        return False
    below = (_leads_to_module(child, depth - 1) for child in entry.below.values())
    return isinstance(entry.get(), torch.nn.Module) or any(below)


def _own_state(live: Any) -> Any:
    try:
        return live.state_dict()
    except (AttributeError, LookupError, TypeError):  # It may have none before its first step.
        return None


def _rename_keys(saved: dict[Any, Any], live: dict[Any, Any]) -> None:
    own = {uncompiled(key): key for key in live if isinstance(key, str)}
    # A module's state lists its parts, which also place a buffer that training has added.
    parts = _Names(f"{name}." if name else "" for name in getattr(live, "_metadata", ()))
    keys = [
        key
        if key in live or not isinstance(key, str)
        else own.get(uncompiled(key), parts.spell(key))
        for key in saved
    ]
    if keys == list(saved) or len(set(keys)) < len(keys):
        return
    items = list(saved.values())
    saved.clear()
    saved.update(zip(keys, items, strict=True))
    if versions := getattr(saved, "_metadata", None):
        vars(saved)["_metadata"] = collections.OrderedDict(
            (parts.spell(f"{name}." if name else "").removesuffix("."), version)
            for name, version in versions.items()
        )


def _rename_groups(state: Any, optimizer: Any) -> None:
    """An optimizer that was made from `named_parameters` would take over the saved names."""
    groups = state.get("param_groups", ()) if isinstance(state, dict) else ()
    for group, own in zip(groups, optimizer.param_groups, strict=False):
        then, now = group.get("param_names", ()), own.get("param_names", ())
        if then and list(map(uncompiled, then)) == list(map(uncompiled, now)):
            group["param_names"] = list(now)
