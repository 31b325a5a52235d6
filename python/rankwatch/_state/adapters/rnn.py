"""Keeps the random state of cuDNN's RNN dropout, which is no part of the GPU's generator.

torch has one such buffer for each GPU. It seeds it from the generator at the first use after that
was set, and has no call that returns it. So a tiny RNN is started, and stopped as it hands the
buffer to cuDNN.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import generators


def take(rnns: Iterable[Any], devices: Iterable[Any]) -> list[Any]:
    """For each of `generators.gpus`: the buffer, or None if its next use will seed it."""
    used = {
        rnn.weight_hh_l0.device
        for rnn in rnns
        if rnn.dropout and rnn.num_layers > 1 and _uses_cudnn(rnn.weight_hh_l0)
    }
    if not used:
        return []
    indices = {device.index for device in used}
    return [
        _buffer(gpu, seeds=False) if gpu in indices else None for gpu in generators.gpus(devices)
    ]


def put_back(buffers: list[Any], states: list[Any], devices: Iterable[Any]) -> None:
    """Also sets the GPUs' generators to `states`."""
    if not torch.cuda.is_available():
        return
    for saved, state, gpu in zip(buffers, states, generators.gpus(devices), strict=False):
        own = None if saved is None else _buffer(gpu, seeds=True)
        if own is None or own.shape != saved.shape:
            torch.cuda.set_rng_state(state, gpu)
        else:
            own.copy_(saved)
            # This twin shares the generator's state, but not its mark that asks for a new seed.
            torch.cuda.default_generators[gpu].graphsafe_get_state().set_state(state)


def _uses_cudnn(weight: Any) -> bool:
    return weight.is_cuda and torch.backends.cudnn.enabled and torch.version.hip is None


class _Stop(Exception):
    pass


class _Interceptor(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, seeds: bool) -> None:
        super().__init__()
        self._seeds = seeds
        self.buffer: Any = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._cudnn_rnn.default:
            self.buffer = args[-1]
            raise _Stop
        if torch.Tag.nondeterministic_seeded in func.tags and not self._seeds:
            raise _Stop
        return func(*args, **(kwargs or {}))


@functools.cache
def _probe(gpu: int) -> tuple[Any, Any]:
    # Made on the meta device, it draws no random numbers.
    rnn = torch.nn.RNN(1, 1, 2, bias=False, dropout=0.5, device="meta", dtype=torch.float32)
    rnn.to_empty(device=torch.device("cuda", gpu))
    return rnn, rnn.weight_hh_l0.new_zeros(1, 1, 1)


def _buffer(gpu: int, seeds: bool) -> Any:
    interceptor = _Interceptor(seeds)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cuda", enabled=False):
        rnn, sample = _probe(gpu)
        state = torch.cuda.get_rng_state(gpu)
        try:
            with interceptor:
                rnn.forward(sample)
        except _Stop:
            pass
    if interceptor.buffer is None:
        # torch had taken the mark off by then.
        torch.cuda.set_rng_state(state, gpu)
    return interceptor.buffer
