"""Makes the functions that write tensors refuse those that may hold garbage."""

import functools
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from ... import _native
from ..._util.patching import BuiltinWrapper, after_import, is_from_a_handler, wrap
from .. import delivery, taint
from ..torch_layers import call_uncompiled
from . import arrays, files, proof


class _Writer(NamedTuple):
    #: As a user calls it.
    name: str
    #: Its first parameters, in order. Those that get the target or the contents have a mark:
    #: ``>file``, ``<obj``, and ``<*`` for all the rest. With no contents, they cannot be searched.
    parameters: str
    #: Whether it also serves to send data, so that only a regular file is guarded.
    files_only: bool = False
    #: A distributed checkpoint makes calls, so a fault must be able to end it.
    makes_calls: bool = False

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any] | None]:
        """The target and the contents of a call."""
        target, contents = None, None
        for place, parameter in enumerate(self.parameters.split()):
            value = args[place] if place < len(args) else kwargs.get(parameter[1:])
            if parameter == "<*":
                contents = [given for given in (*args, *kwargs.values()) if given is not target]
            elif parameter[0] == "<":
                contents = [value]
            elif parameter[0] == ">":
                target = value
        return target, contents


_PICKLE = _Writer("pickle.dump", "<obj >file", files_only=True)
_WRITERS = {
    "torch.serialization": {"save": _Writer("torch.save", "<obj >f")},
    "torch.jit._serialization": {"save": _Writer("torch.jit.save", "m >f")},
    "torch.jit._script": {"RecursiveScriptModule.save": _Writer("ScriptModule.save", "self >f")},
    "torch.export": {"save": _Writer("torch.export.save", "ep >f")},
    "torch.distributed.checkpoint.state_dict_saver": {
        name: _Writer(f"torch.distributed.checkpoint.{name}", "", makes_calls=True)
        for name in ("save", "async_save", "save_state_dict")
    },
    "safetensors.torch": {
        "save": _Writer("safetensors.torch.save", "<tensors"),
        "save_file": _Writer("safetensors.torch.save_file", "<tensors >filename"),
        "save_model": _Writer("safetensors.torch.save_model", "<model >filename"),
    },
    "safetensors.numpy": {
        "save": _Writer("safetensors.numpy.save", "<tensor_dict"),
        "save_file": _Writer("safetensors.numpy.save_file", "<tensor_dict >filename"),
    },
    "numpy": {
        "save": _Writer("numpy.save", ">file <arr", files_only=True),
        "savez": _Writer("numpy.savez", ">file <*", files_only=True),
        "savez_compressed": _Writer("numpy.savez_compressed", ">file <*", files_only=True),
        "savetxt": _Writer("numpy.savetxt", ">fname <X", files_only=True),
    },
    "joblib.numpy_pickle": {"dump": _Writer("joblib.dump", "<value >filename", files_only=True)},
    "dill._dill": {"dump": _PICKLE._replace(name="dill.dump")},
}
#: Their tensors have passed the guard of the whole checkpoint, or are on their way to a rank.
_SAVES_IN_PARTS = "torch.distributed."

_Pickler = pickle.Pickler


def install() -> None:
    for name in _WRITERS:
        after_import(name, _guard_module)
    after_import("pickle", _guard_pickle)
    pickle.Pickler = Pickler  # type: ignore[misc]


def _guard_module(module: ModuleType) -> None:
    for path, writer in _WRITERS[module.__name__].items():
        *classes, name = path.split(".")
        wrap(functools.reduce(getattr, classes, module), name)(functools.partial(_write, writer))


def _guard_pickle(module: Any) -> None:
    module.dump = BuiltinWrapper(module.dump, functools.partial(_write, _PICKLE), "pickle")


class Pickler(_Pickler):
    """Pickles as the built-in one does, which cannot be changed and does not tell its file."""

    __module__ = "pickle"
    __file: Any = None

    # A subclass of the built-in one may call these by the name `pickle.Pickler`, so no `super()`.
    def __init__(self, file: Any, *args: Any, **kwargs: Any) -> None:
        _Pickler.__init__(self, file, *args, **kwargs)
        self.__file = file

    def dump(self, obj: Any, /) -> None:
        file = getattr(self, "_Pickler__file", None)
        _write(_PICKLE, lambda *_: _Pickler.dump(self, obj), obj, file)


def _write(writer: _Writer, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _native.is_watched() or not hasattr(sys.modules.get("torch"), "is_storage"):
        return real(*args, **kwargs)
    is_guarded = call_uncompiled(_guard, writer, args, kwargs, sys._getframe(1).f_back)
    if writer.makes_calls or not is_guarded:
        return real(*args, **kwargs)
    with delivery.shield():
        return real(*args, **kwargs)


def _guard(writer: _Writer, args: tuple[Any, ...], kwargs: dict[str, Any], caller: Any) -> bool:
    """Whether this call writes a checkpoint. One that may not be written raises."""
    target, contents = writer.split(args, kwargs)
    # Pickling a tensor saves its storage, and handlers need that to send each other objects.
    if contents and sys.modules["torch"].is_storage(contents[0]):
        return False
    is_file, kept = True, None
    if writer.files_only or _native.fault_info():
        is_file, kept = files.look_at(target)
    if writer.files_only and not is_file:
        return False
    _check(writer, contents, kept, _is_a_part(caller))
    return True


def _is_a_part(caller: Any) -> bool:
    return caller is not None and str(caller.f_globals.get("__name__")).startswith(_SAVES_IN_PARTS)


def _check(
    writer: _Writer, contents: list[Any] | None, kept: files.KeptFile | None, is_a_part: bool
) -> None:
    if _native.has_open_gpu_calls() and _may_use_the_gpu(contents):
        # The save would wait for these too, but only once it has emptied the old file.
        sys.modules["torch"].cuda.current_stream().synchronize()
    if taint.may_be_tainted() and not is_a_part:
        taint.await_check()
    refusal = None
    if taint.is_tainted() and not _is_safe(writer, contents):
        refusal = (
            f"{writer.name} refuses to write tensors, because a fault may have left garbage in "
            "them. To write them anyway, call fault.allow_saving() first."
        )
    if kept is not None:
        kept.refusal = refusal
    if refusal:
        delivery.raise_fault(refusal)


def _may_use_the_gpu(contents: list[Any] | None) -> bool:
    found = _arrays_in(contents)
    cuda = sys.modules["torch"].cuda
    if found is None:
        return bool(cuda.is_initialized())
    return any(getattr(array, "is_cuda", False) for array in found)


def _is_safe(writer: _Writer, contents: list[Any] | None) -> bool:
    if writer.makes_calls:  # One rank's proof says nothing of the others' shards.
        return False
    found = _arrays_in(contents)
    return (found is not None and not found) or proof.are_untouched(found)


def _arrays_in(contents: list[Any] | None) -> list[Any] | None:
    """None if the contents cannot be searched."""
    if contents is None:
        return None
    kinds, is_storage, found = arrays.kinds(), sys.modules["torch"].is_storage, []

    class Search(_Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if is_storage(value):
                raise pickle.PicklingError
            # An array of objects is searched as a list is.
            if not isinstance(value, kinds) or getattr(value.dtype, "hasobject", False):  # type: ignore[attr-defined]
                return None
            found.append(value)
            return 0

    class Nowhere:
        @staticmethod
        def write(_: object) -> None:
            """Drops what is pickled."""

    try:
        Search(Nowhere(), pickle.HIGHEST_PROTOCOL).dump(contents)
    except Exception as error:
        if delivery.is_fault(error) or is_from_a_handler(error):
            raise
        return None
    return found
