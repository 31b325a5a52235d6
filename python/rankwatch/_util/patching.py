"""Wraps other modules' functions as those modules are imported, or at once if they have been."""

import functools
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .warn import warn_once

Patch = Callable[[ModuleType], None]


def wrap(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces ``owner.name``, if it exists, by a function that gets the original first."""

    def decorator(wrapper: Callable[..., Any]) -> None:
        real = getattr(owner, name, None)
        if real is not None:

            @functools.wraps(real)
            def wrapped(*args: Any, **kwargs: Any) -> Any:
                return wrapper(real, *args, **kwargs)

            setattr(owner, name, wrapped)

    return decorator


class BuiltinWrapper:
    """Takes the place of a built-in function, which does not become a method in a class's body."""

    def __init__(self, real: Any, wrapper: Callable[..., Any], module: str) -> None:
        functools.update_wrapper(self, real)
        self._call = functools.partial(wrapper, real)
        self.__module__ = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])

    def __repr__(self) -> str:
        return repr(vars(self)["__wrapped__"])


def is_from_a_handler(error: BaseException) -> bool:
    """A script's signal handler can raise in the midst of our code, and the error is its own."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _apply(patch: Patch, module: ModuleType) -> None:
    try:
        patch(module)
    except Exception as error:
        if is_from_a_handler(error):
            raise
        warn_once(f"{module.__name__} is not as expected, and is left alone: {error!r}")


def _apply_late(patch: Patch, module: ModuleType) -> None:
    """Also reaches the global names to which ``from module import name`` has bound a function."""
    before = dict(vars(module))
    _apply(patch, module)
    now = vars(module)
    replaced = {id(old): now[name] for name, old in before.items() if now[name] is not old}
    if not replaced:
        return
    # A lazy module would load if it were asked in the usual way.
    modules = [
        module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)
    ]
    scopes = [object.__getattribute__(module, "__dict__") for module in modules]
    # A function that was pickled, as Ray's training function is, has globals of its own.
    scopes += [frame.f_globals for frame, _ in traceback.walk_stack(None)]
    for scope in scopes:
        scope.update(
            {
                name: replaced[id(value)]
                for name, value in scope.copy().items()
                if id(value) in replaced
            }
        )


class _Finder:
    def __init__(self) -> None:
        self.patches: dict[str, list[Patch]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        patches = self.patches.pop(name, None)
        if patches is None:
            return None
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec = next(filter(None, specs), None)
        finally:
            self.patches[name] = patches
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                loader.exec_module = execute
                for patch in patches:
                    _apply(patch, module)

        loader.exec_module = exec_module
        return spec


_finder = _Finder()


def after_import(name: str, patch: Patch) -> None:
    if name in sys.modules:
        _apply_late(patch, sys.modules[name])
        return
    _finder.patches.setdefault(name, []).append(patch)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
