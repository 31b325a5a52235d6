"""Looks at this rank's own gradients before DDP or FSDP2 reduces them, in every step.

After the reduction a NaN is on all ranks. The hooks only read, so results are unchanged. Nothing
is looked at where ranks share a model in other ways too, since a NaN could come by those.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..._runtime import data_parallel
from ..._runtime.save_guard import steps
from ..._runtime.torch_layers import call_uncompiled
from ..serialize import shards
from . import buckets, norms, replicas, trained

_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
_COPY_IN = "foreach_reduce_scatter_copy_in"


class Watch:
    def __init__(self) -> None:
        self.log = norms.Log()
        self._offered: weakref.WeakSet[Any] = weakref.WeakSet()
        self._ddps: list[_Ddp] = []
        self._has_begun = False
        self._scatters = 0

    def follow(self, values: dict[str, Any]) -> None:
        """At `State()` and at each commit, since a model may be wrapped later."""
        if self._has_begun and all(ddp in self._offered for ddp in data_parallel.ddps()):
            return
        if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() < 2:
            return
        survey = trained.survey(values)
        for ddp in survey.ddps:
            data_parallel.note(ddp)
        held = [one for _, one in survey.parameters.values() if one.requires_grad]
        sharded = list(filter(shards.is_dtensor, held))
        is_plain = all(map(_is_only_data_parallel, sharded))
        is_watched = not self._has_begun and bool(sharded) and is_plain and self._hook_fsdp()
        for ddp in data_parallel.ddps():
            if ddp not in self._offered and is_plain and _is_watchable(ddp, survey):
                self._ddps.append(_Ddp(ddp, self._add))
                is_watched = True
            self._offered.add(ddp)
        if is_watched:
            self.log.prepare(any(parameter.is_cuda for parameter in held))
        self._has_begun = True

    def _add(self, found: list[Any]) -> None:
        # Each of these is a collective, so all ranks count alike.
        reduction = self._scatters + sum(ddp.reductions() for ddp in self._ddps)
        self.log.add(found, reduction, steps.count())

    def _hook_fsdp(self) -> bool:
        if (real := getattr(sys.modules.get(_FSDP), _COPY_IN, None)) is None:
            return False

        def measure(arguments: tuple[Any, ...]) -> None:
            self._scatters += 1
            if len(arguments) > 1 and not _is_capturing():
                self._add(norms.of([arguments[1]]))

        def copy_in(*arguments: Any, **keywords: Any) -> Any:
            result = real(*arguments, **keywords)
            if not torch.compiler.is_compiling():
                call_uncompiled(measure, arguments)
            return result

        setattr(sys.modules[_FSDP], _COPY_IN, _traceable(copy_in))
        return True


class _Ddp:
    """DDP leaves `grad` as it is until the backward pass ends, so one look then is enough."""

    def __init__(self, ddp: Any, add: Callable[[list[Any]], None]) -> None:
        self._ddp, self._add = weakref.ref(ddp), add
        self._reductions = 0
        parameters = [one for one in replicas.reduced_by(ddp) if one.requires_grad]
        self._parameters = list(map(weakref.ref, parameters))
        #: The reduction writes into `grad` itself, so each is looked at as it comes.
        self._is_in_place = bool(
            ddp.gradient_as_bucket_view or buckets.sparse_weights(ddp.modules())
        )
        self._norms: list[Any] = []
        self._pass = -1

        hook = functools.partial(call_uncompiled, self._note_gradient)
        if not (self._is_in_place or ddp.find_unused_parameters or ddp.static_graph):
            parameters = parameters[:1] + parameters[1:][-1:]
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(hook)

    def reductions(self) -> int:
        if (ddp := self._ddp()) is not None:
            self._reductions = steps.reductions(ddp)
        return self._reductions

    def _note_gradient(self, parameter: Any) -> None:
        ddp = self._ddp()
        # Under `no_sync` gradients add up, and the pass that reduces them will show them all.
        if ddp is None or not ddp.require_forward_param_sync:
            return
        if replicas.uses_join(ddp) or _is_capturing():
            return
        if self._is_in_place:
            self._norms += norms.of([parameter.grad])
        if (current := torch._C._current_graph_task_id()) not in (self._pass, -1):
            self._pass = current
            # DDP queues its own, which puts the sums into `grad`, only after the last gradient.
            torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    def _end_pass(self) -> None:
        call_uncompiled(self._look)

    def _look(self) -> None:
        found, self._norms = self._norms, []
        if _is_capturing():
            return
        if not self._is_in_place:
            found = norms.of([getattr(one(), "grad", None) for one in self._parameters])
        self._add(found)


def _is_watchable(ddp: Any, survey: trained.Survey) -> bool:
    is_held = any(id(parameter) in survey.parameters for parameter in ddp.parameters())
    is_whole = len(replicas.ranks_of(ddp)) == dist.get_world_size()
    return is_held and is_whole and not getattr(ddp, "_use_python_reducer", False)


def _is_only_data_parallel(dtensor: Any) -> bool:
    """As under FSDP2 and HSDP, which shard along the mesh's last dimension."""
    is_whole = dtensor.device_mesh.size() == dist.get_world_size()
    return is_whole and all(placement.is_replicate() for placement in dtensor.placements[:-1])


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _traceable(function: Any) -> Any:
    """Dynamo breaks the graph at a function from rankwatch's folder."""
    function.__code__ = function.__code__.replace(co_filename="<rankwatch>")
    return function
