"""Notes the script's DDP wrappers and model averagers, which a State need not be given."""

import itertools
import weakref
from types import ModuleType
from typing import Any

from .._util.patching import after_import, wrap

_ddps: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_has_averager = False


def install() -> None:
    after_import("torch.nn.parallel.distributed", _follow_ddp)
    after_import("torch.distributed.algorithms.model_averaging.averagers", _follow_averagers)


def _follow_ddp(module: ModuleType) -> None:
    @wrap(module.DistributedDataParallel, "_ddp_init_helper")
    def init(real: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = real(ddp, *args, **kwargs)
        note(ddp)
        return result


def _follow_averagers(module: ModuleType) -> None:
    @wrap(module.ModelAverager, "__init__")
    def init(real: Any, /, *args: Any, **kwargs: Any) -> None:
        global _has_averager
        _has_averager = True
        real(*args, **kwargs)


def note(ddp: Any) -> None:
    """Also for one that was made before ``install()``."""
    if all(ddp is not known for known in ddps()):
        _ddps[next(_numbers)] = ddp


def ddps() -> list[Any]:
    """Oldest first."""
    return list(_ddps.values())


def has_averager() -> bool:
    return _has_averager
