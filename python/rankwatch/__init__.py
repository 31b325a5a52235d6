"""A watchdog for PyTorch distributed jobs.

Launch with ``rankwatch run`` in place of ``torchrun``. When one rank fails, the others get a
``Fault``. Importing this package does not import torch.
"""

# Importing `typing` would add a megabyte to each keeper.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import huggingface as huggingface
    from . import lightning as lightning
    from ._api import install, notify, on_fault, phase
    from ._fault import Fault
    from ._state import State

__all__ = ["Fault", "State", "install", "notify", "on_fault", "phase"]


def __getattr__(name: str) -> object:
    # `Fault` derives from one of torch's classes, and a keeper needs none of these names.
    from importlib import import_module

    if name in ("huggingface", "lightning"):
        return import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module 'rankwatch' has no attribute {name!r}")
    module = {"Fault": "._fault", "State": "._state"}.get(name, "._api")
    value = getattr(import_module(module, __name__), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
