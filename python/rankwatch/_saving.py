"""Keeps a tainted rank from writing tensors over a good checkpoint."""

import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import _delivery, _native
from ._patching import after_import, is_from_a_handler, wrap
from ._torch.layers import call_uncompiled

#: For each module: its functions that write, and the keyword of their first argument.
_WRITERS = {
    "torch.serialization": {"save": "obj"},
    "torch.distributed.checkpoint.state_dict_saver": dict.fromkeys(
        ["save", "async_save", "save_state_dict"], "state_dict"
    ),
    "safetensors.torch": {"save": "tensors", "save_file": "tensors", "save_model": "model"},
}

_allowed: set[int] = set()


def install() -> None:
    for name in _WRITERS:
        after_import(name, _guard_module)


def allow(fault_number: int) -> None:
    _allowed.add(fault_number)


def _guard_module(module: ModuleType) -> None:
    for function, keyword in _WRITERS[module.__name__].items():
        wrap(module, function)(_guard(f"{module.__name__}.{function}", keyword))


def _guard(name: str, keyword: str) -> Callable[..., Any]:
    # A distributed checkpoint makes calls, so a fault must be able to end it.
    is_local = "checkpoint" not in name
    name = name.replace(".serialization", "").replace(".state_dict_saver", "")

    def check(contents: object) -> None:
        if _native.has_open_gpu_calls() and _holds_a_tensor(contents, lambda it: it.is_cuda):
            # The save would wait for these too, but only once it has emptied the old file.
            sys.modules["torch"].cuda.current_stream().synchronize()
        if is_tainted() and (not is_local or _holds_a_tensor(contents, lambda _: True)):
            _delivery.raise_fault(
                f"{name} refuses to write tensors, because a fault may have left garbage in "
                "them. To write them anyway, call fault.allow_saving() first."
            )

    def guarded(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        torch = sys.modules["torch"]
        contents = args[0] if args else kwargs.get(keyword)
        # Pickling a tensor saves its storage, and handlers need that to send each other objects.
        if not _native.is_watched() or torch.is_storage(contents):
            return real(*args, **kwargs)
        call_uncompiled(check, contents)
        if not is_local:
            return real(*args, **kwargs)
        with _delivery.shield():
            return real(*args, **kwargs)

    return guarded


def is_tainted() -> bool:
    notice = _native.notice()
    if notice is None or notice[0] in _allowed or _native.policy() == "observe":
        return False
    return _native.is_tainted(notice[0])


class _Found(Exception):
    pass


def _holds_a_tensor(contents: object, wanted: Callable[[Any], bool]) -> bool:
    tensor = sys.modules["torch"].Tensor

    class Search(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if isinstance(value, tensor) and wanted(value):
                raise _Found
            return 0 if isinstance(value, tensor) else None

    class Nowhere:
        write = staticmethod(len)

    try:
        Search(Nowhere(), pickle.HIGHEST_PROTOCOL).dump(contents)
    except Exception as error:
        if _delivery.is_fault(error) or is_from_a_handler(error):
            raise
        return True  # What cannot be searched may hold one.
    return False
