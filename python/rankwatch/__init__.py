"""A watchdog for PyTorch distributed jobs.

Launch with ``rankwatch run`` in place of ``torchrun``. When one rank fails, the others get a
``Fault``. Importing this package does not import torch.
"""

# Importing `typing` would add a megabyte to each keeper.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import huggingface as huggingface
    from . import lightning as lightning
    from ._runtime.api import notify, on_fault, phase
    from ._runtime.fault import Fault
    from ._state.state import State
    from ._worker.boot import install

__all__ = ["Fault", "State", "install", "notify", "on_fault", "phase"]

_DEFINED_IN = {
    "Fault": "rankwatch._runtime.fault",
    "State": "rankwatch._state.state",
    "install": "rankwatch._worker.boot",
    "notify": "rankwatch._runtime.api",
    "on_fault": "rankwatch._runtime.api",
    "phase": "rankwatch._runtime.api",
}


def __getattr__(name: str) -> object:
    # `Fault` derives from one of torch's classes, and a keeper needs none of these names.
    from importlib import import_module

    if name in ("huggingface", "lightning"):
        return import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module 'rankwatch' has no attribute {name!r}")
    value = getattr(import_module(_DEFINED_IN[name]), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
