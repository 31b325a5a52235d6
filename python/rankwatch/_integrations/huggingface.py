"""Ties a Hugging Face `Trainer` to its phases and its commits."""

import sys
import traceback
from typing import Any

from transformers import Trainer, TrainerCallback

from .._runtime import api, sidecar
from .._state.compare import weights
from .._util.patching import wrap
from .._util.warn import warn_once
from . import huggingface_loop, phases

#: The trainer's attribute for its phase of evaluation, which also shows that it is wrapped.
_EVALUATION = "_rankwatch_evaluation"


class Callback(TrainerCallback):  # type: ignore[misc]
    """Marks saving and evaluation as phases, and commits each step of the first ``train()``.

    ``timeout`` is how long other ranks wait for a save, or for one batch of an evaluation.
    """

    __module__ = "rankwatch.huggingface"

    def __init__(self, *, timeout: phases.Timeout = phases.TIMEOUT) -> None:
        self._timeout = phases.checked(timeout)
        self._evaluation = phases.Phase("evaluate", timeout)
        # The trainer sets a seed of its own, after the script has made the model.
        self._is_seeded = weights.is_seeded()

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._attach(state)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (trainer := self._attach(state)) is not None:
            huggingface_loop.begin(trainer, self._is_seeded)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._evaluation.renew()

    def _attach(self, state: Any) -> Any:
        if not (sidecar.start_if_due() or api.is_watched()):
            return None
        if (trainer := _caller(state)) is None:
            warn_once("the callback does nothing, because no transformers.Trainer is calling it")
            return None
        if _EVALUATION not in vars(trainer):
            setattr(trainer, _EVALUATION, phases.Phase("evaluate", self._timeout))
            _mark_phases(trainer, self._timeout)
        self._evaluation = getattr(trainer, _EVALUATION)
        return trainer


def _caller(state: Any) -> Any:
    """Callbacks are not told their trainer."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(owner, Trainer) and getattr(owner, "state", None) is state:
            return owner
    return None


def _mark_phases(trainer: Any, timeout: phases.Timeout) -> None:
    def evaluate(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        with getattr(trainer, _EVALUATION).around():
            return real(*args, **kwargs)

    def save(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        phases.refuse_if_tainted("Trainer")
        with api.phase("save", timeout):
            return real(*args, **kwargs)

    for name in ("evaluate", "predict"):
        wrap(trainer, name)(evaluate)
    for name in ("save_model", "_save_checkpoint"):
        wrap(trainer, name)(save)
