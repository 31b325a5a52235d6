"""Tells the gradients that an optimizer's step has used from those that are still pending.

A commit leaves out the used ones, trusting the script to zero them before it adds to them. This
watches the backward passes, and notices a script that does not. From then on all are kept.
"""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..._util.patching import wrap
from .optimizers import is_stock, parameters

_instances: "weakref.WeakSet[SpentGradients]" = weakref.WeakSet()


def _stamp(gradient: Any) -> tuple[int, int, int]:
    """Changes when the gradient is replaced or written to."""
    local = getattr(gradient, "_local_tensor", gradient)
    return gradient._cdata, gradient._version, local._version


class _Used:
    """A gradient that a step has used."""

    __slots__ = ("is_left_out", "left_over", "parameter", "passes", "stamp")

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        #: None once something has been added to it.
        self.stamp: Any = _stamp(parameter.grad)
        self.is_left_out = False
        self.passes = 0
        #: For each pass that has added to it: what the script had done before, and its norm then.
        self.left_over: list[tuple[Any, Any]] = []


class SpentGradients:
    def __init__(self) -> None:
        #: A parameter whose step has needed a gradient that a commit had left out.
        self.carried: Any = None
        #: Optimizers that have stepped since the last backward pass.
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._used: dict[int, _Used] = {}
        #: Whether a pass has run since the last step.
        self._has_computed = False
        #: A script that makes its gradients without autograd shows nothing of when it does.
        self._uses_autograd = False
        #: The ways of zeroing in place that have been checked. A check waits for the device.
        self._trusted: set[Any] = set()
        _install()
        _instances.add(self)

    def leave_out(self, leaves: dict[str, Any]) -> dict[str, None]:
        """The keys of those `leaves` whose gradients are used up. All have a gradient."""
        self._update()
        found: dict[str, None] = {}
        for key, leaf in leaves.items():
            used = self._used.get(id(leaf))
            if used is not None and used.stamp is not None:
                used.is_left_out, found[key] = True, None
        return found

    def _drop_changed(self) -> None:
        for key, used in list(self._used.items()):
            if (gradient := used.parameter.grad) is None:
                del self._used[key]
            elif used.stamp is not None and self._has_computed and _stamp(gradient) != used.stamp:
                used.stamp = None  # The script has put there what it had computed.

    def _update(self) -> None:
        self._drop_changed()
        for optimizer in self._stepped:
            for parameter in parameters(optimizer):
                if parameter.grad is not None:
                    self._used[id(parameter)] = _Used(parameter)
        self._stepped.clear()

    def stepped(self, optimizer: Any) -> None:
        for parameter in parameters(optimizer) if self._used else ():
            used = self._used.pop(id(parameter), None)
            if used is not None and used.left_over and parameter.grad is not None:
                way = next((way for way, norm in used.left_over if norm == 0), None)
                if way is None:
                    self.carried = parameter
                else:
                    self._trusted.add(way)
        self._drop_changed()
        if self._uses_autograd:
            self._stepped.add(optimizer)
        self._has_computed = False

    def before_pass(self) -> list[tuple[_Used, Any, Any]]:
        self._update()
        self._has_computed = self._uses_autograd = True
        watched: list[tuple[_Used, Any, Any]] = []
        unchecked = []
        for used in self._used.values():
            stamp = _stamp(used.parameter.grad)
            way = (id(used.parameter), used.passes, stamp == used.stamp)
            used.passes += 1
            if used.stamp is not None:
                used.stamp = stamp
            if used.is_left_out and way in self._trusted:
                used.is_left_out, used.left_over = False, []
            if used.is_left_out:
                unchecked.append((used, stamp, way))
            else:
                watched.append((used, stamp, None))
        norms = _norms([used.parameter.grad for used, _, _ in unchecked])
        for (used, stamp, way), norm in zip(unchecked, norms, strict=True):
            watched.append((used, stamp, (way, norm)))
        return watched

    def after_pass(self, watched: list[tuple[_Used, Any, Any]]) -> None:
        for used, stamp, left_over in watched:
            gradient = used.parameter.grad
            if gradient is not None and _stamp(gradient) != stamp:
                used.stamp = None
                if left_over is not None:
                    used.left_over.append(left_over)

    def replayed(self) -> None:
        """A CUDA graph may have done anything to the gradients, and leaves no trace."""
        self._uses_autograd = True
        self._stepped.clear()
        self._used.clear()


def _norms(gradients: list[Any]) -> list[Any]:
    local = [getattr(gradient, "_local_tensor", gradient) for gradient in gradients]
    dense = [one._values() if one.is_sparse else one for one in local]
    with torch.no_grad():
        return list(torch._foreach_norm(dense, 1)) if dense else []


def _is_captured() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _after_step(optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling() and not _is_captured():
        for instance in _instances:
            instance.stepped(optimizer)


@functools.cache
def _install() -> None:
    register_optimizer_step_post_hook(_after_step)

    @wrap(torch.amp.GradScaler, "step")
    def step(real: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that is skipped uses up the gradients too."""
        result = real(scaler, optimizer, *args, **kwargs)
        if is_stock(optimizer):
            _after_step(optimizer)
        return result

    engine = torch.autograd._engine_run_backward

    def backward(*args: Any, **kwargs: Any) -> Any:
        if _is_captured() or torch._C._current_graph_task_id() != -1:
            return engine(*args, **kwargs)
        passes = [(instance, instance.before_pass()) for instance in _instances]
        result = engine(*args, **kwargs)
        for instance, watched in passes:
            instance.after_pass(watched)
        return result

    # A compiled function may call `backward`, and the pass must still be seen.
    torch.autograd._engine_run_backward = torch._disable_dynamo(backward)

    @wrap(torch.cuda.CUDAGraph, "replay")
    def replay(real: Any, graph: Any) -> Any:
        for instance in _instances:
            instance.replayed()
        return real(graph)
