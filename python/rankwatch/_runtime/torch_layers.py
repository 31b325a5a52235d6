"""Fits rankwatch under the layers that torch builds on its collectives."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._util.patching import after_import, wrap
from . import data_parallel, delivery

#: By module: the functions that catch every exception and raise one of their own in its place.
_DISGUISERS = {
    "torch.distributed.pipelining.stage": [
        "_PipelineStageBase.forward_one_chunk",
        "_PipelineStageBase.backward_one_chunk",
        "_PipelineStageBase.backward_weight_one_chunk",
    ],
    "torch.distributed.tensor._dispatch": [
        "OpDispatcher._propagate_op_sharding_dispatch_slow_path"
    ],
    "torch._dynamo.convert_frame": ["_compile"],
}


def install() -> None:
    data_parallel.install()
    for name in _DISGUISERS:
        after_import(name, _let_faults_through)
    # Dynamo would trace into the wrappers of torch's functions, and break the graph at each line.
    after_import("torch._dynamo.trace_rules", lambda rules: rules.add("rankwatch"))


def call_uncompiled(function: Callable[..., object], *args: object) -> object:
    """Dynamo skips rankwatch's own frames, but would compile those of torch that they call."""
    # `torch.compiler.disable` would import Dynamo, and is itself compiled.
    set_hook = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame
    hook = set_hook(None)
    try:
        return function(*args)
    finally:
        set_hook(hook)


def _let_faults_through(module: ModuleType) -> None:
    for path in _DISGUISERS[module.__name__]:
        *classes, name = path.split(".")
        wrap(functools.reduce(getattr, classes, module), name)(_undisguised)


def _undisguised(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    handled_before = sys.exc_info()[1]
    try:
        return real(*args, **kwargs)
    except Exception as error:
        fault = delivery.fault_behind(error)
        if fault is None or fault is error or fault is handled_before:
            raise
    raise fault
