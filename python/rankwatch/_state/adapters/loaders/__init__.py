"""Makes a DataLoader in a State go on with its next batch, and keeps its dataset out of commits."""

import sys
import weakref
from typing import Any

from torch.utils.data import DataLoader

from ...._util.warn import warn_once
from ...errors import StateError
from .. import generators
from . import hooks, sites, stateful
from .parts import OwnGenerators, base_of, get_states, reachable, set_states
from .steps import ScriptSteps
from .tracker import Tracker


def is_loader(value: object) -> bool:
    """A subclass with a `state_dict` of its own making is like any other stateful object."""
    if not isinstance(value, DataLoader):
        return False
    is_plain = not hasattr(type(value), "load_state_dict") or base_of(value) is not value
    return is_plain or stateful.is_stateful_loader(value)


def follow(values: dict[str, Any]) -> ScriptSteps:
    """Before a resume, and before the script makes the iterators that are to resume."""
    hooks.watch_iterators()
    own = {name: value for name, value in values.items() if generators.is_generator(value)}
    trackers: dict[Tracker, None] = {}
    for name, value in values.items():
        for path, found, _ in reachable({name: value}, _hides_loaders):
            if is_loader(found):
                trackers[_tracker(found, path, own)] = None
    ledgers = [tracker.ledger for tracker in trackers]
    return ScriptSteps(ledgers, lambda: any(tracker.ahead for tracker in trackers))


def follow_late(name: str, value: Any) -> None:
    if is_loader(value) and value not in hooks.trackers:
        _tracker(value, f"state.{name}").is_late = True


def _hides_loaders(value: Any) -> bool:
    """A stateful object of the script's own sees to the loaders in it."""
    return is_loader(value) or hasattr(type(value), "load_state_dict")


def _tracker(loader: Any, name: str = "a DataLoader", own: dict[str, Any] | None = None) -> Tracker:
    if loader not in hooks.trackers:
        outer = {frame.f_code for frame in sites.stack()}
        hooks.follow(loader, Tracker(loader, name, own or {}, outer))
    return hooks.trackers[loader]


def take(loader: Any) -> tuple[Any, Any]:
    """What a save shows of it, and what else a resume needs."""
    tracker = _tracker(loader)
    if loader.num_workers > 1 and not getattr(loader, "in_order", True):
        raise StateError(
            f"{tracker.name} has in_order=False, so a resume cannot tell which batches are done. "
            "Leave that option out."
        )
    if any(_belongs(iterator, loader) for iterator in hooks.strays):
        raise StateError(
            f"the script reads {tracker.name} through an iterator that was made before State() had "
            "the loader, and that cannot resume. Give the loader to State(), and call iter() after."
        )
    return tracker.take(loader)


def load(loader: Any, state: Any, extra: Any, where: str) -> None:
    tracker = _tracker(loader, where)
    if isinstance(extra, dict):
        tracker.load(loader, state, extra)
    else:
        tracker.load_format_1(loader, state, extra)


def load_whole(loader: Any, pickled: Any, where: str) -> None:
    """An old save holds a copy of the loader, and nothing on its place in the epoch."""
    saved = get_states(OwnGenerators({"0": pickled}).found())
    set_states(OwnGenerators({"0": loader}).found(), saved)
    warn_once(f"the save does not say how far {where} had come, so that starts its epoch again")


def _belongs(iterator: Any, loader: Any) -> bool:
    return iterator._index_sampler is loader._index_sampler and iterator._dataset is loader.dataset


class Strays:
    """Points out a loader that the script trains with, and has not given to State."""

    def __init__(self) -> None:
        #: How far each had come at the last commit at which it had moved.
        self._seen: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._kept: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_said = False

    def check(self, values: dict[str, Any]) -> None:
        """After a commit. One sight proves nothing: a look at a batch may leave its iterator."""
        for iterator in () if self._is_said else list(hooks.strays):
            before, taken = self._seen.get(iterator, sys.maxsize), iterator._num_yielded
            self._seen[iterator] = taken
            if before < taken and iterator not in self._kept:
                if _is_kept(iterator, values):
                    self._kept.add(iterator)
                    continue
                self._is_said = True
                warn_once(
                    f"a DataLoader of {type(iterator._dataset).__name__} is in mid-epoch at this "
                    "commit and is not in the State, so a resume would start its epoch again. "
                    "Give it to State, as in State(..., loader=loader)."
                )
                break
        hooks.strays.clear()


def _is_kept(iterator: Any, values: dict[str, Any]) -> bool:
    """Whether a stateful object of the State is, or holds, its dataset or sampler."""
    sampler = iterator._index_sampler
    sought = {id(iterator._dataset), id(sampler), id(getattr(sampler, "sampler", sampler))}
    keepers = (
        value for _, value, _ in reachable(values) if hasattr(type(value), "load_state_dict")
    )
    return any(id(held) in sought for keeper in keepers for _, held, _ in reachable({"": keeper}))
