"""Makes torchdata's StatefulDataLoader resume exactly from its own state, which needs no replay.

A loader applies a loaded state when it next makes an iterator. Making one draws from the
generators, which the run that was never interrupted did not do at this point.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from .. import generators
from . import stateful_workers
from .parts import base_of

_MODULE = "torchdata.stateful_dataloader"


def is_stateful_loader(value: object) -> bool:
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(value, module.StatefulDataLoader)


def keeps_its_position(loader: Any) -> bool:
    """False if torchdata would draw the order of the sampler or the stream anew."""
    if not is_stateful_loader(loader):
        return False
    if not _is_stock(loader) or hasattr(loader.dataset, "state_dict"):
        return True
    if isinstance(loader.dataset, data.IterableDataset):
        # Any other iterator may have a `state_dict`.
        return not inspect.isgeneratorfunction(loader.dataset.__iter__)
    sampler = loader._index_sampler
    if type(sampler).__module__.startswith(_MODULE):
        sampler = getattr(sampler, "sampler", sampler)
    return (
        hasattr(sampler, "state_dict")
        or type(sampler).__module__.startswith(_MODULE)
        or type(sampler) in (data.SequentialSampler, data.DistributedSampler)
    )


def _is_stock(loader: Any) -> bool:
    return type(loader).state_dict is sys.modules[_MODULE].StatefulDataLoader.state_dict


def take(loader: Any, iterator: Any) -> tuple[Any, list[bytes | None]]:
    """Its state and its workers' generators, as `iterator` has them, or else its latest one."""
    base = base_of(loader)
    latest = base._iterator
    if latest is None and _is_stock(loader):
        # `state_dict` would start the epoch now, before the script has called `set_epoch`.
        return base.next_iter_state or {}, []
    if iterator is not None and base is loader:
        base._iterator = iterator
    try:
        with stateful_workers.reporting(base, []):
            return loader.state_dict(), stateful_workers.generators_of(base._iterator)
    finally:
        if latest is not None:
            base._iterator = latest


def load(loader: Any, state: Any, workers: list[bytes | None]) -> None:
    base = base_of(loader)
    loader.load_state_dict(state)
    if base.next_iter_state is not None:
        base._get_iterator = lambda: _resumed_iterator(base, workers)


def _resumed_iterator(loader: Any, workers: list[bytes | None]) -> Any:
    del loader._get_iterator
    shared, own = generators.take(), [one.get_state() for one in _generators(loader)]
    given = (loader.next_iter_state or {}).get("_num_yielded")
    with stateful_workers.reporting(loader, workers):
        iterator = loader._get_iterator()
    if given is not None:
        # torchdata counts a stream's batches again as it skips them, and then skips twice that.
        iterator._num_yielded = given
    generators.put_back(shared)
    set_generators(loader, own)
    if iterator._finished:
        _end(loader, iterator)
    return iterator


def end_the_epoch(loader: Any) -> None:
    """The script had left the epoch whose state was loaded, so the next iterator starts anew."""
    base = base_of(loader)
    if "_get_iterator" in vars(base):
        base._iterator, base._initial_iter_for_state_dict = base._get_iterator(), True
    if base._initial_iter_for_state_dict:
        _end(base, base._iterator)


def _end(loader: Any, iterator: Any) -> None:
    iterator._finished = True
    if getattr(loader.sampler, "next_yielded", None) is not None:
        # StatefulDistributedSampler would apply the finished epoch's position to the next one.
        loader.sampler.next_yielded = None


@contextlib.contextmanager
def set_aside(loader: Any) -> Iterator[None]:
    """An iterator that is made meanwhile leaves the loaded state alone."""
    held = vars(base_of(loader))
    names = ("_get_iterator", "next_iter_state", "_initial_iter_for_state_dict")
    before = {name: held.pop(name) for name in names if name in held}
    held.update(next_iter_state=None, _initial_iter_for_state_dict=False)
    try:
        yield
    finally:
        held.update(before)


def _generators(loader: Any) -> list[Any]:
    found = (loader.generator, getattr(loader.sampler, "generator", None))
    return [one for one in found if isinstance(one, torch.Generator)]


def set_generators(loader: Any, states: list[Any]) -> None:
    for generator, state in zip(_generators(loader), states, strict=False):
        generator.set_state(state)
