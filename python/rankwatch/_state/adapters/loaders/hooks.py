"""Lets a State see the script's iterators: those of its loaders, and those that it misses."""

import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data._utils.fetch import _IterableDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...._util.patching import wrap
from . import gaps
from .draws import current
from .tracker import Tracker

trackers: weakref.WeakKeyDictionary[Any, Tracker] = weakref.WeakKeyDictionary()
#: Iterators that no tracker follows and that have given a batch since the last commit.
strays: weakref.WeakSet[Any] = weakref.WeakSet()

_hooked: weakref.WeakSet[type] = weakref.WeakSet()


def follow(loader: Any, tracker: Tracker) -> None:
    watch_iterators()
    trackers[loader] = tracker
    owner: Any = next(kind for kind in type(loader).__mro__ if "__iter__" in vars(kind))
    if owner in _hooked:
        return
    _hooked.add(owner)
    real = owner.__iter__

    @functools.wraps(real)
    def iterate(self: Any) -> Iterator[Any]:
        # A subclass's own `__iter__` may be calling this one.
        is_outermost = type(self).__iter__ is iterate and type(self).__hash__ is not None
        tracker = trackers.get(self) if is_outermost else None
        if tracker is None or tracker.process != os.getpid():
            return real(self)  # type: ignore[no-any-return]
        return tracker.open(self, real)

    owner.__iter__ = iterate


@functools.cache
def watch_iterators() -> None:
    # A worker is forked from within an iterator.
    os.register_at_fork(after_in_child=lambda: setattr(current, "draws", None))

    def draw(real: Any, *arguments: Any) -> Any:
        draws = current.draws
        if draws is None or not draws.is_needed:
            return real(*arguments)
        return draws.call(real, *arguments)

    wrap(_BaseDataLoaderIter, "_next_index")(draw)
    wrap(_IterableDatasetFetcher, "fetch")(draw)

    @wrap(_BaseDataLoaderIter, "__next__")
    def advance(real: Any, iterator: Any) -> Any:
        if current.draws is not None:
            return real(iterator)
        strays.discard(iterator)
        batch = real(iterator)
        strays.add(iterator)
        return batch

    # Around the above, to which a draw that is left out is one like any other.
    @wrap(_BaseDataLoaderIter, "_next_index")
    def draw_past_gaps(real: Any, iterator: Any) -> Any:
        batches = gaps.current.batches
        return (
            batches.draw(real, iterator) if batches and batches.owns(iterator) else real(iterator)
        )

    @wrap(_BaseDataLoaderIter, "__next__")
    def load(real: Any, iterator: Any) -> Any:
        batches = gaps.current.batches
        return (
            batches.load(real, iterator) if batches and batches.owns(iterator) else real(iterator)
        )
