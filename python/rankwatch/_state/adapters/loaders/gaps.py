"""Leaves batches out of a loader's epochs, as if its data had never had them.

A batch's *position* is its place in the epoch that the loader would give. Its *number* counts only
the batches that the script gets.
"""

import collections
import contextlib
import functools
import inspect
import json
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from ...._util.warn import say
from .. import generators
from .parts import base_of

#: The classes whose `__iter__` gives one batch for each draw from the sampler.
_ONE_FOR_ONE = {
    "torch.utils.data.dataloader.DataLoader",
    "torchdata.stateful_dataloader.stateful_dataloader.StatefulDataLoader",
    "accelerate.data_loader.DataLoaderShard",
}


class Listener(Protocol):
    """Is told of the batches that the script has not had before."""

    #: Whether it needs to know their samples.
    is_watching: bool

    def loading(self, batches: "Pass", number: int) -> None:
        """The loader is at work on this one, which may be ahead of the script."""

    def took(self, batches: "Pass", number: int) -> None: ...

    def finished(self, batches: "Pass") -> None: ...


class Ledger:
    """What one loader leaves out, and how it is read. Commits keep it."""

    def __init__(self, name: str) -> None:
        self.name = name
        #: For an epoch's number, the positions that are left out.
        self.gaps: dict[int, list[int]] = {}
        #: Each step that the run has left out, as `Pass.skip_of` names it.
        self.skips: list[str] = []
        self.epochs_begun = 0
        #: How many steps have taken each number of batches, and how many the present one has.
        self.step_sizes: collections.Counter[int] = collections.Counter()
        self.in_step = 0
        self.listener: Listener | None = None
        #: The number of the epoch that the script is in.
        self.running: int | None = None

    def take(self) -> dict[str, Any]:
        return {
            "gaps": dict(self.gaps),
            "skips": list(self.skips),
            "epochs_begun": self.epochs_begun,
            "step_sizes": dict(self.step_sizes),
            "in_step": self.in_step,
        }

    def load(self, record: dict[str, Any] | None) -> None:
        if record is not None:
            self.gaps, self.skips = dict(record["gaps"]), list(record["skips"])
            self.epochs_begun, self.in_step = record["epochs_begun"], record["in_step"]
            self.step_sizes = collections.Counter(record["step_sizes"])

    def leave_out(self, skip: str) -> None:
        if skip not in self.skips:
            self.skips.append(skip)
            for name, epoch, position in json.loads(skip):
                if name == self.name:
                    self.gaps[epoch] = sorted({*self.gaps.get(epoch, ()), position})

    def begin_epoch(self) -> int:
        self.epochs_begun += 1
        return self.epochs_begun - 1

    def shorten(self, length: int, epoch: int | None) -> int:
        gaps = [] if epoch is None else self.gaps.get(epoch, [])
        return length - sum(gap < length for gap in gaps)


class _Thread(threading.local):
    batches: "Pass | None" = None


#: Set while this thread is inside an iterator whose batches are left out or watched.
current = _Thread()


class Pass:
    """One iterator's way through an epoch, of which the script has already had `done` batches.

    Where it can, it drops a batch's indices, so that its samples are never loaded. Otherwise it
    loads the batch, and takes back what that has drawn from the global generators.
    """

    def __init__(
        self, ledger: Ledger, loader: Any, epoch: int, done: int = 0, *, opens: bool = True
    ) -> None:
        """`opens` says that the iterator is made through `open`."""
        self.ledger, self.epoch = ledger, epoch
        self.drops_indices = _is_one_for_one(loader) and (opens or _draws_late(loader))
        #: The number of its next batch.
        self.taken, self._done = 0, done
        self._dataset = loader.dataset if self.drops_indices else None
        self._drawn = self._loaded = 0
        self._samples: dict[int, Any] = {}
        self._is_loading = False

    @property
    def gaps(self) -> list[int]:
        return self.ledger.gaps.get(self.epoch, [])

    @property
    def _is_watched(self) -> bool:
        return self.ledger.listener is not None and self.ledger.listener.is_watching

    def position(self, number: int) -> int:
        for gap in self.gaps:
            number += gap <= number
        return number

    def samples(self, number: int) -> list[Any] | None:
        return self._samples.get(self.position(number))

    @staticmethod
    def skip_of(batches: list[tuple["Pass", int]]) -> str:
        """Names these batches for `Ledger.leave_out`."""
        return json.dumps([(one.ledger.name, one.epoch, one.position(n)) for one, n in batches])

    def _position_after(self, taken: int) -> int:
        return self.position(taken - 1) + 1 if taken else 0

    def begin_at(self, taken: int) -> None:
        """For an iterator that gets past so many batches by its own means."""
        self.taken = self._loaded = taken
        self._drawn = self._position_after(taken)

    def open(self, opener: Callable[[], Iterator[Any]], taken: int = 0) -> Iterator[Any]:
        """Workers are given their first indices at once."""
        self.begin_at(taken)
        with self._reading():
            return opener()

    def over(self, iterator: Iterator[Any]) -> Iterator[Any]:
        with contextlib.suppress(StopIteration):
            while True:
                yield self.next(iterator)

    def next(self, iterator: Iterator[Any], advance: Callable[[Any], Any] = next) -> Any:
        number = self.taken
        listener = self.ledger.listener if number >= self._done else None
        if listener is not None and not self.drops_indices:
            listener.loading(self, number)
        self.taken += 1  # Also if the batch fails to load, since the script may go on after that.
        try:
            with self._reading():
                if self.gaps and not self.drops_indices:
                    self._drop_before(number, functools.partial(advance, iterator))
                batch = advance(iterator)
        except StopIteration:
            self.taken -= 1
            if listener is not None:
                listener.finished(self)
            raise
        if listener is not None:
            listener.took(self, number)
        return batch

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        is_needed = self.drops_indices and (self.gaps or self.ledger.listener)
        outer, current.batches = current.batches, self if is_needed else None
        try:
            yield
        finally:
            current.batches = outer

    def _drop_before(self, number: int, advance: Callable[[], Any]) -> None:
        for position in range(self._position_after(number), self.position(number)):
            states = generators.take()
            try:
                advance()
            finally:
                generators.put_back(states)
            self._report(position, None)

    def owns(self, iterator: Any) -> bool:
        """A dataset may read a loader of its own."""
        return iterator._dataset is self._dataset

    def draw(self, real: Callable[[Any], Any], iterator: Any) -> Any:
        """In place of torch's iterator's next draw from the sampler."""
        while True:
            position, indices = self._drawn, real(iterator)
            self._drawn += 1
            if position not in self.gaps:
                break
            # torchdata brings a sampler back by its count of the draws.
            if hasattr(iterator, "_sampler_iter_yielded"):
                iterator._sampler_iter_yielded += 1
            self._report(position, _listed(indices))
        if self._is_watched and position >= self._done:
            self._samples[position] = _listed(indices)
            self._tell_of_loading()
        return indices

    def load(self, real: Callable[[Any], Any], iterator: Any) -> Any:
        """In place of its `__next__`."""
        self._loaded, self._is_loading = self._loaded + 1, True
        try:
            self._tell_of_loading()
            return real(iterator)
        finally:
            self._is_loading = False

    def _tell_of_loading(self) -> None:
        if self._is_loading and self._loaded > self._done and self.ledger.listener is not None:
            self.ledger.listener.loading(self, self._loaded - 1)

    def _report(self, position: int, samples: list[Any] | None) -> None:
        if position >= self._position_after(self._done):
            rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
            say(f"rank {rank} leaves out {self.describe(position, samples)}")

    def describe(self, position: int, samples: list[Any] | None) -> str:
        held = "" if samples is None else f" (samples {', '.join(map(str, samples))})"
        return f"batch {position} of epoch {self.epoch} of {self.ledger.name}{held}"


def _is_one_for_one(loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    base = base_of(loader)
    # These work out where their sampler stands from the number of batches given.
    if hasattr(base, "snapshot_every_n_steps") and (
        base is not loader or (base.num_workers and base.snapshot_every_n_steps != 1)
    ):
        return False
    owner = next(kind for kind in type(loader).__mro__ if "__iter__" in vars(kind))
    return f"{owner.__module__}.{owner.__name__}" in _ONE_FOR_ONE


def _draws_late(loader: Any) -> bool:
    """Whether its iterator draws nothing until it is asked for a batch."""
    return not loader.num_workers or inspect.isgeneratorfunction(type(loader).__iter__)


def _listed(indices: Any) -> list[Any]:
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    return list(indices) if isinstance(indices, list | tuple | range) else [indices]


_shortened: weakref.WeakKeyDictionary[Any, Ledger] = weakref.WeakKeyDictionary()


def shorten_length(loader: Any, ledger: Ledger) -> None:
    """So that `i + 1 == len(loader)` still finds the last batch of an epoch that has gaps."""
    _shortened[loader] = ledger
    _wrap_length(next(kind for kind in type(loader).__mro__ if "__len__" in vars(kind)))


@functools.cache
def _wrap_length(owner: Any) -> None:
    real = owner.__len__

    @functools.wraps(real)
    def length(self: Any) -> int:
        is_outermost = type(self).__len__ is length and type(self).__hash__ is not None
        ledger = _shortened.get(self) if is_outermost else None
        whole: int = real(self)
        return whole if ledger is None else ledger.shorten(whole, ledger.running)

    owner.__len__ = length
