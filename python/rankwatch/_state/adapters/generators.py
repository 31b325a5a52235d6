"""Random generators: the process's global ones, and those that a script makes."""

import random
import sys
from collections.abc import Iterable
from typing import Any

import torch


def take(devices: Iterable[Any] = ()) -> dict[str, Any]:
    """The global generators, with those of the current GPU and of `devices`."""
    states: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = numpy.get_state(legacy=False)
    if torch.cuda.is_initialized():
        states["cuda"] = [torch.cuda.get_rng_state(gpu) for gpu in gpus(devices)]
    return states


def put_back(states: dict[str, Any], devices: Iterable[Any] = ()) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"])
    if "numpy" in states:
        import numpy.random

        numpy.random.set_state(states["numpy"])
    if "cuda" in states and torch.cuda.is_available():
        for state, gpu in zip(states["cuda"], gpus(devices), strict=False):
            # Setting it would also make cuDNN seed the dropout of RNNs anew.
            if not torch.equal(state, torch.cuda.get_rng_state(gpu)):
                torch.cuda.set_rng_state(state, gpu)


def gpus(devices: Iterable[Any]) -> list[int]:
    """By role and not by index, since a new job may give this rank another GPU."""
    used = sorted({device.index for device in devices if device.type == "cuda"})
    current = torch.cuda.current_device()
    return [*used, *([] if current in used else [current])]


def is_generator(value: object) -> bool:
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState, numpy.BitGenerator)
    return isinstance(value, kinds)


def copy_state(source: Any, target: Any) -> None:
    if isinstance(target, random.Random):
        target.setstate(source.getstate())
    elif isinstance(target, torch.Generator):
        target.set_state(source.get_state())
    elif hasattr(target, "set_state"):
        target.set_state(source.get_state(legacy=False))
    else:
        getattr(target, "bit_generator", target).state = getattr(
            source, "bit_generator", source
        ).state
