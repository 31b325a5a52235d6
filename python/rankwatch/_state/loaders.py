"""Makes torchdata's StatefulDataLoader resume exactly.

A loader applies a loaded state when it next makes an iterator. Making one draws from the
generators, which the run that was never interrupted did not do at this point.
"""

import sys
from typing import Any

import torch

from .._warn import warn_once
from . import generators


def is_loader(value: object) -> bool:
    module = sys.modules.get("torchdata.stateful_dataloader")
    return module is not None and isinstance(value, module.StatefulDataLoader)


def take(loader: Any) -> tuple[Any, list[Any]]:
    """Its state, and the states of its own generators."""
    stock = sys.modules["torchdata.stateful_dataloader"].StatefulDataLoader
    if loader._iterator is None and type(loader).state_dict is stock.state_dict:
        # `state_dict` would start the epoch now, before the script has called `set_epoch`.
        state = loader.next_iter_state or {}
    else:
        state = loader.state_dict()
    return state, [it.get_state() for it in _generators(loader)]


def load(loader: Any, state: Any, own: list[Any], where: str) -> None:
    if loader._iterator is not None and not loader._initial_iter_for_state_dict:
        warn_once(
            f"an iterator of {where} was made before State(), and does not resume. If the "
            "script trains with it, make it after State()."
        )
    data = torch.utils.data
    forgetful = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
    if type(loader.sampler) in forgetful:
        warn_once(
            f"{where} finishes this epoch in another order, because its "
            f"{type(loader.sampler).__name__} has no state_dict. Use shuffle=True or a "
            "DistributedSampler."
        )
    loader.load_state_dict(state)
    _set_generators(loader, own)
    if loader.next_iter_state is not None:
        loader._get_iterator = lambda: _resumed_iterator(loader)


def _resumed_iterator(loader: Any) -> Any:
    del loader._get_iterator
    shared, own = generators.take(), [it.get_state() for it in _generators(loader)]
    iterator = loader._get_iterator()
    generators.put_back(shared)
    _set_generators(loader, own)
    if iterator._finished and getattr(loader.sampler, "next_yielded", None) is not None:
        # StatefulDistributedSampler would apply the finished epoch's position to the next one.
        loader.sampler.next_yielded = None
    return iterator


def _generators(loader: Any) -> list[Any]:
    found = (loader.generator, getattr(loader.sampler, "generator", None))
    return [it for it in found if isinstance(it, torch.Generator)]


def _set_generators(loader: Any, states: list[Any]) -> None:
    for generator, state in zip(_generators(loader), states, strict=False):
        generator.set_state(state)
