"""Finds the first tensor of a rank's forward and backward passes that is not finite.

The hooks only read, so the results are those of a run without them. They see a parameter's
gradient before DDP or FSDP reduces it, after which a NaN is on all ranks.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .loaders.parts import reachable


class _Hook:
    """A copy of it, as in a copy of the model that the script makes meanwhile, does nothing."""

    __torch_unserializable__ = True

    def __init__(self, method: Callable[..., None], *first: Any) -> None:
        self._method, self._first = method, first

    def __call__(self, *arguments: Any) -> None:
        self._method(*self._first, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (contextlib.nullcontext(), "__exit__")


class NanSearch:
    """Calls `found` with how many places it has passed, and with the first bad one in words.

    It does so only once a gradient is bad too, since a model may mask its NaNs.
    """

    def __init__(self, values: dict[str, Any], found: Callable[[int, str], None]) -> None:
        self._found = found
        self._passed = 0
        self._first: tuple[int, str] | None = None
        self.has_found = False
        self._handles: list[Any] = []
        #: By their ids, which stay theirs for as long as they are held.
        self._hooked: dict[int, Any] = {}
        for path, root, _ in reachable(values, lambda value: isinstance(value, torch.nn.Module)):
            if isinstance(root, torch.nn.Module):
                self._hook_model(path, root)

    def _hook_model(self, path: str, root: Any) -> None:
        # Hooks could make the compiler cut its graphs elsewhere, and so round in another way.
        is_compiled = any(map(_is_compiled, root.modules()))
        for name, module in root.named_modules(prefix=path):
            self._hook_parameters(name, module)
            if not is_compiled and id(module) not in self._hooked:
                self._hooked[id(module)] = module
                before, after = _Hook(self._before, name), _Hook(self._after, name)
                self._handles.append(module.register_forward_pre_hook(before, with_kwargs=True))
                self._handles.append(module.register_forward_hook(after))

    def _hook_parameters(self, name: str, module: Any) -> None:
        for own, parameter in module.named_parameters(name, recurse=False):
            is_hookable = parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter)
            if is_hookable and id(parameter) not in self._hooked:
                self._hooked[id(parameter)] = parameter
                look = _Hook(self._look_at_gradient, f"in the gradient of {own}", True)
                self._handles.append(parameter.register_hook(look))

    def _before(self, name: str, module: Any, arguments: Any, keywords: Any) -> None:
        if _is_training():
            # FSDP gives a module its whole parameters only now.
            self._hook_parameters(name, module)
            self._look(f"in the input of {_label(name, module)}", (arguments, keywords))

    def _after(self, name: str, module: Any, arguments: Any, output: Any) -> None:
        if not _is_training():
            return
        self._look(f"in the output of {_label(name, module)}", output)
        place = f"in the gradient of the output of {_label(name, module)}"
        for tensor in _tensors(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(_Hook(self._look_at_gradient, place, False))

    def _look(self, place: str, value: Any) -> None:
        self._passed += 1
        # Masks are made of -inf, and the maximum passes over that.
        are_fine = (tensor.detach().max() < math.inf for tensor in _tensors(value))
        if self._first is None and not all(are_fine):
            self._first = self._passed, place

    def _look_at_gradient(self, place: str, is_of_a_parameter: bool, gradient: Any) -> None:
        if not _can_look():
            return
        self._passed += 1
        if not self.has_found and not all(tensor.isfinite().all() for tensor in _tensors(gradient)):
            self._first = self._first or (self._passed, place)
            if is_of_a_parameter:
                self.has_found = True
                self._found(*self._first)

    def forget(self) -> None:
        """A step has ended, and the weights are still finite."""
        self._first, self.has_found = None, False

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._hooked = [], {}


def _is_compiled(module: Any) -> bool:
    return (
        "_orig_mod" in module._modules
        or isinstance(module, torch.jit.ScriptModule)
        or module._compiled_call_impl is not None
    )


def _can_look() -> bool:
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _is_training() -> bool:
    return _can_look() and torch.is_grad_enabled()


def _label(name: str, module: Any) -> str:
    return f"{name} ({type(module).__name__})"


def _tensors(value: Any) -> list[Any]:
    """Only plain ones, since a look at a DTensor could be a collective."""
    return [
        leaf
        for leaf in pytree.tree_leaves(value)
        if type(leaf) is torch.Tensor
        and leaf.is_floating_point()
        and leaf.layout == torch.strided
        and not (leaf.is_nested or leaf.is_meta)
        and leaf.itemsize > 1
        and leaf.numel()
    ]
