"""Ties a Lightning `Trainer` to its phases and its commits, and guards its way out."""

import signal
import sys
import threading
from importlib import import_module, util
from typing import TYPE_CHECKING, Any

from .. import _native
from .._runtime import api, delivery, exits, preemption, sidecar
from .._util.warn import say
from . import lightning_loop, phases, run
from .overrides import Overrides

#: Lightning comes under two names, and the trainer of each wants a callback of its own kind.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _bases() -> tuple[type, ...]:
    names = [name for name in _PACKAGES if name in sys.modules]
    names = names or [name for name in _PACKAGES if util.find_spec(name)] or ["lightning"]
    return tuple(import_module(_PACKAGES[name]).Callback for name in names)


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
        self._overrides = Overrides()
        self._lightnings_handler: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as a spawned rank gets, is tied to no trainer."""
        return vars(self) | vars(Callback(timeout=self._timeout))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._overrides.close()
        if not (sidecar.start_if_due() or api.is_watched()):
            return
        overrides = self._overrides
        overrides.wrap(trainer, "save_checkpoint", lambda *a, **k: self._save(trainer, *a, **k))
        for callback in trainer.callbacks:
            if callback is not self:
                overrides.wrap(callback, "on_exception", _on_the_way_out)
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            overrides.wrap(loop, "run", self._evaluate)
        overrides.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", self._evaluate)
        if stage == "fit":
            lightning_loop.prepare(trainer, overrides)
        if stage == "fit" and run.saves() and threading.current_thread() is threading.main_thread():
            preemption.watch()
            overrides.wrap(
                trainer._signal_connector, "register_signal_handlers", self._take_sigterm
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        commits = _native.is_watched() and lightning_loop.begin(trainer, self._overrides)
        if not commits and self._lightnings_handler is not None:
            signal.signal(signal.SIGTERM, self._lightnings_handler)
        self._lightnings_handler = None

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._evaluation.renew()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._overrides.close()

    def _take_sigterm(self, register: Any) -> None:
        """Lightning's handler broadcasts wherever it strikes, and ranks stop at different steps."""
        scripts = signal.getsignal(signal.SIGTERM)
        register()

        def relay(*details: Any) -> None:
            _native.preempt()
            scripts(*details)  # type: ignore[operator, misc]

        preemption.is_relayed = callable(scripts)
        ours = relay if callable(scripts) else signal.SIG_DFL
        self._lightnings_handler = signal.signal(signal.SIGTERM, ours)
        _native.watch_sigterm()

    def _evaluate(self, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._evaluation.around():
            return real(*args, **kwargs)

    def _save(self, trainer: Any, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        error = sys.exc_info()[1]
        is_own = isinstance(error, Exception) and not delivery.follows_from_a_fault(error)
        if is_own and trainer.interrupted and trainer.world_size > 1:
            # The save's barrier would meet the others' next call, and a mismatch hide the error.
            exits.report_early(error)  # type: ignore[arg-type]
        phases.refuse_if_tainted("Lightning")
        with api.phase("save", self._timeout):
            return real(*args, **kwargs)


def _on_the_way_out(real: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """A refused save must neither replace the first exception nor stop Lightning's clean-up."""
    try:
        real(trainer, *args, **kwargs)
    except Exception as error:
        if not delivery.is_fault(error):
            raise
        if trainer.is_global_zero:
            say(f"{real.__qualname__} was cut short: {error}")
