"""Ties a Lightning `Trainer` to its phases and its commits, and guards its way out."""

import signal
import sys
import threading
from importlib import import_module, util
from typing import TYPE_CHECKING, Any

from .. import _api, _delivery, _exits, _native, _sidecar
from .._state import preemption
from .._warn import say
from . import lightning_loop, phases, run
from .standins import StandIns

#: Lightning comes under two names, and the trainer of each wants a callback of its own kind.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _bases() -> tuple[type, ...]:
    names = [it for it in _PACKAGES if it in sys.modules]
    names = names or [it for it in _PACKAGES if util.find_spec(it)] or ["lightning"]
    return tuple(import_module(_PACKAGES[it]).Callback for it in names)


if TYPE_CHECKING:
    _Base = object
else:
    _Base = type("_Base", _bases(), {"__module__": __name__})


class Callback(_Base):
    """Marks saving and evaluation as phases, and commits each step of the first ``fit()``.

    ``timeout`` is how long other ranks wait for a save, or for one batch of an evaluation.
    """

    __module__ = "rankwatch.lightning"

    def __init__(self, *, timeout: phases.Timeout = phases.TIMEOUT) -> None:
        self._timeout = phases.checked(timeout)
        self._evaluation = phases.Phase("evaluate", timeout)
        self._standins = StandIns()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as a spawned rank gets, is tied to no trainer."""
        return type(self), (), self._timeout

    def __setstate__(self, timeout: phases.Timeout) -> None:
        Callback.__init__(self, timeout=timeout)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._standins.close()
        if not (_sidecar.start_if_due() or _api.is_watched()):
            return
        standins = self._standins
        standins.wrap(trainer, "save_checkpoint", lambda *a, **k: self._save(trainer, *a, **k))
        for callback in trainer.callbacks:
            if callback is not self:
                standins.wrap(callback, "on_exception", _on_the_way_out)
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            standins.wrap(loop, "run", self._evaluate)
        standins.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", self._evaluate)
        if run.saves():
            preemption.watch()
            standins.wrap(trainer._signal_connector, "register_signal_handlers", _keep_sigterm)
        if stage == "fit":
            lightning_loop.prepare(trainer, standins)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if _native.is_watched():
            lightning_loop.begin(trainer, self._standins)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._evaluation.renew()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._standins.close()

    def _evaluate(self, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._evaluation.around():
            return real(*args, **kwargs)

    def _save(self, trainer: Any, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        error = sys.exc_info()[1]
        is_own = isinstance(error, Exception) and not _delivery.follows_from_a_fault(error)
        if is_own and trainer.interrupted and trainer.world_size > 1:
            # The save's barrier would meet the others' next call, and a mismatch hide the error.
            _exits.report_early(error)  # type: ignore[arg-type]
        phases.refuse_if_tainted("Lightning")
        with _api.phase("save", self._timeout):
            return real(*args, **kwargs)


def _on_the_way_out(real: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """A refused save must neither replace the first exception nor stop Lightning's clean-up."""
    try:
        real(trainer, *args, **kwargs)
    except Exception as error:
        if not _delivery.is_fault(error):
            raise
        if trainer.is_global_zero:
            say(f"{real.__qualname__} was cut short: {error}")


def _keep_sigterm(register: Any) -> None:
    """Lightning's handler broadcasts wherever it strikes, and stops ranks at different steps."""
    scripts = signal.getsignal(signal.SIGTERM)
    register()
    if threading.current_thread() is not threading.main_thread():
        return
    if callable(scripts):

        def relay(*details: Any) -> None:
            _native.preempt()
            scripts(*details)

        preemption.is_relayed = True
        signal.signal(signal.SIGTERM, relay)
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _native.watch_sigterm()
