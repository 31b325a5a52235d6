"""Notes, while the job is healthy, where the training loop's steps lie among its calls."""

import math
import operator
import sys
import weakref
from types import ModuleType
from typing import Any, NamedTuple

from ... import _native
from ..._util.patching import after_import, wrap
from ..torch_layers import call_uncompiled


class Forward(NamedTuple):
    """The end of a DDP model's forward pass."""

    call: int
    #: How many optimizer steps had begun.
    steps: int
    versions: int


#: The latest call whose result may have been used with no wait that would have raised.
_used: float = 0
_steps = 0
#: A step that is compiled, or captured in a CUDA graph, runs again without its hooks.
_has_hidden_steps = False
_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_forwards: weakref.WeakKeyDictionary[Any, Forward] = weakref.WeakKeyDictionary()
_reductions: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_version = operator.attrgetter("_version")


def install() -> None:
    after_import("torch.optim.optimizer", _follow_optimizers)
    after_import("torch.nn.parallel.distributed", _follow_ddp)


def _follow_optimizers(module: ModuleType) -> None:
    torch = sys.modules["torch"]

    def before(optimizer: Any, args: object, kwargs: object) -> None:
        global _has_hidden_steps
        if torch.compiler.is_compiling():
            _has_hidden_steps = True
        else:
            _before_step(optimizer)

    def after(optimizer: Any, args: object, kwargs: object) -> None:
        if not torch.compiler.is_compiling():
            _after_step()

    # Dynamo breaks the graph at a function from rankwatch's folder, and these it must trace.
    for hook in (before, after):
        hook.__code__ = hook.__code__.replace(co_filename="<rankwatch>")
    module.register_optimizer_step_pre_hook(before)
    module.register_optimizer_step_post_hook(after)


def _before_step(optimizer: Any) -> None:
    global _used, _steps, _has_hidden_steps
    if _native.is_watched():
        # A step that never ends has left some weights behind.
        _used, _steps = math.inf, _steps + 1
        _optimizers[id(optimizer)] = optimizer
        cuda = sys.modules["torch"].cuda
        _has_hidden_steps |= cuda.is_initialized() and cuda.is_current_stream_capturing()


def _after_step() -> None:
    global _used
    if _native.is_watched():
        _used = _native.last_call()


def _follow_ddp(module: ModuleType) -> None:
    # Each forward pass ends with this, unless Dynamo traces DDP itself and must not meet our code.
    wrap(module.DistributedDataParallel, "_check_sync_bufs_post_fwd")(_after_forward)
    c10d = getattr(sys.modules["torch"]._C, "_distributed_c10d", None)
    wrap(getattr(c10d, "Work", None), "is_completed")(_poll)
    wrap(sys.modules["torch"]._C.Future, "done")(_poll)


def _after_forward(real: Any, ddp: Any) -> Any:
    if _native.is_watched():
        call_uncompiled(_note_forward, ddp)
    return real(ddp)


def _note_forward(ddp: Any) -> None:
    if ddp.require_backward_grad_sync and sys.modules["torch"].is_grad_enabled():
        _reductions[ddp] = reductions(ddp) + 1
    if (versions := _versions(ddp)) is not None:
        _forwards[ddp] = Forward(_native.last_call(), _steps, versions)


def _poll(real: Any, work: Any) -> Any:
    """A call that has failed is complete too, and a script that polls is not told."""
    global _used
    if (is_complete := real(work)) and _native.is_watched():
        _used = max(_used, _native.last_call())
    return is_complete


def _weights(ddp: Any) -> list[Any]:
    return [*ddp._module_parameters, *ddp.modules_buffers]


def _versions(ddp: Any) -> int | None:
    try:
        return sum(map(_version, _weights(ddp)))
    except (AttributeError, RuntimeError):  # Tensors made in inference mode have no version.
        return None


def count() -> int:
    """How many optimizer steps have begun."""
    return _steps


def stepped() -> set[int]:
    """The ids of the optimizers that have begun a step."""
    return set(_optimizers)


def reductions(ddp: Any) -> int:
    """How many of its forward passes have prepared for a reduction of the gradients."""
    return _reductions.get(ddp, 0)


def owners() -> list[Any]:
    """The DDP models and the optimizers that have run."""
    return [*_forwards, *_optimizers.values()]


def may_have_used(call: int) -> bool:
    """Whether a step was made, or a poll succeeded, once this call had been issued."""
    return _used >= call


def updated_in_backward() -> list[Any]:
    """The weights that changed after their forward pass by no step, as an overlapped one does."""
    return [
        weight
        for ddp, forward in list(_forwards.items())
        if forward.steps == _steps and forward.versions != _versions(ddp)
        for weight in _weights(ddp)
    ]


def waiting_for_their_step(call: int) -> list[Any]:
    """The weights and the optimizers' state, if the call lies between forward pass and step.

    Nothing that the host has queued since the call writes to these. That takes an optimizer, since
    an update by hand through ``.data`` leaves no trace.
    """
    models = [
        ddp
        for ddp, forward in list(_forwards.items())
        if forward.call < call and (forward.steps, forward.versions) == (_steps, _versions(ddp))
    ]
    if _has_hidden_steps or not models:
        return []
    optimizers = list(_optimizers.values())
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    stepped = {id(parameter) for group in groups for parameter in group["params"]}
    weights = [weight for ddp in models for weight in _weights(ddp)]
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    return [
        *(weight for weight in weights if id(weight) in stepped or not weight.requires_grad),
        *(value for state in states if isinstance(state, dict) for value in state.values()),
        *(group.get("lr") for group in groups),
    ]
