"""A worker's part in the replay of a failed step: it says which batches the step takes and where
its NaNs begin, and leaves out the steps that the keepers have given up.
"""

from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _native
from .._util.warn import warn_once
from .adapters.loaders import hooks
from .adapters.loaders.gaps import Pass
from .adapters.loaders.parts import reachable
from .adapters.loaders.steps import OUTSIDE, ScriptSteps, Step, Steps
from .adapters.nans import NanSearch
from .memory import finite

_NO_LOADER = "the State has no loader to advance"
_BAD_GRADIENTS = (
    "the last commit was made within the step, and holds gradients that are not finite. Commit "
    "after the optimizer's step"
)
#: In characters, for the incident. The log has the whole of each batch that is left out.
_LONGEST = 1500


def prepare(steps: Steps) -> None:
    """Before the loaders give a batch, and again once their ledgers have been loaded."""
    config = _native.replay_config()
    for ledger in steps.ledgers:
        for skip in config.skips:
            ledger.leave_out(skip)
    if config.max_skips or config.non_finite:
        steps.listen()
        steps.is_watching = config.commits > 0
    if any(ledger.gaps or ledger.listener for ledger in steps.ledgers):
        hooks.watch_iterators()


class Replay:
    """Made once the values have been resumed. In a job that has not failed it only counts."""

    def __init__(self, values: dict[str, Any], steps: Steps) -> None:
        config = _native.replay_config()
        self._steps, self._max_skips = steps, config.max_skips
        self._commits_left = config.commits if config.max_skips or config.non_finite else 0
        self._values: dict[str, Any] = {}
        self._check: finite.Check | None = None
        self._search: NanSearch | None = None
        self._step, self._is_finite, self._has_bad_gradients = OUTSIDE, True, False
        self._told = 0
        #: Those that end with the replay.
        self._hooks: list[Any] = []
        prepare(steps)
        if isinstance(steps, ScriptSteps) and (self._max_skips or self._commits_left):
            found = (value for _, value, _ in reachable(values))
            steps.has_optimizer = any(isinstance(one, torch.optim.Optimizer) for one in found)
            hook = register_optimizer_step_pre_hook(self._before_optimizer_step)
            if not self._max_skips:
                self._hooks.append(hook)
        if self._commits_left:
            if config.non_finite:
                self._hooks.append(register_optimizer_step_post_hook(self._after_optimizer_step))
                self._values, self._check = dict(values), finite.Check(values)
                self._search = NanSearch(values, self._tell_of_nan)
                self._has_bad_gradients = _has_bad_gradients(values)
            steps.tell = self._move_to
            self._move_to(OUTSIDE)

    def note_commit(self) -> None:
        if self._max_skips and not self._steps.ledgers:
            warn_once(
                f"--max-skips has no effect: {_NO_LOADER}. Give it one, as in "
                "State(..., loader=loader)."
            )
        self._steps.note_commit()
        if self._commits_left == 1:
            self._end()
        elif self._commits_left:
            self._commits_left -= 1
            self._move_to(OUTSIDE)

    def _end(self) -> None:
        """The last word stands, since a GPU may yet find this commit bad."""
        if self._search is not None:
            self._search.close()
        for hook in self._hooks:
            hook.remove()
        self._commits_left, self._steps.tell, self._steps.is_watching = 0, None, False
        self._values, self._check, self._search = {}, None, None

    def _before_optimizer_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._steps.note_optimizer_step()

    def _after_optimizer_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._search is not None and self._settle():
            if self._search.has_found:
                _native.tell_nan_source(None)
            self._search.forget()

    def _settle(self) -> bool:
        """Lets the step so far show its fault. False once the weights have gone bad."""
        if torch.cuda.is_initialized():
            if torch.cuda.is_current_stream_capturing():
                return self._is_finite
            torch.cuda.current_stream().synchronize()
        if self._check is not None and self._is_finite:
            try:
                with torch.inference_mode():
                    self._check.begin(self._values, None)
            except finite.NonFinite:
                self._is_finite = False
                self._tell()
                if self._search is not None:
                    self._search.close()
        return self._is_finite

    def _move_to(self, step: Step) -> None:
        if self._settle():
            self._step = step
            self._tell()

    def _tell(self) -> None:
        step = self._step
        words = "; ".join(one.describe(one.position(n), one.samples(n)) for one, n in step.taken)
        words = words if len(words) <= _LONGEST else f"{words[:_LONGEST]}..."
        self._told += 1
        skip = Pass.skip_of(step.taken + step.rest)
        _native.tell_step(self._is_finite, self._told, words, skip, self._obstacle())

    def _obstacle(self) -> str | None:
        ledgers = self._steps.ledgers
        if not ledgers:
            return _NO_LOADER
        if max(len(ledger.skips) for ledger in ledgers) >= self._max_skips:
            return f"--max-skips {self._max_skips} is used up"
        if self._step.is_begun and self._has_bad_gradients:
            return _BAD_GRADIENTS
        return self._step.obstacle

    @staticmethod
    def _tell_of_nan(order: int, place: str) -> None:
        _native.tell_nan_source((order, place))


def _has_bad_gradients(values: dict[str, Any]) -> bool:
    models = (one for _, one, _ in reachable(values) if isinstance(one, torch.nn.Module))
    gradients = (parameter.grad for model in models for parameter in model.parameters())
    local = (getattr(gradient, "_local_tensor", gradient) for gradient in gradients)
    dense = (one for one in local if one is not None and one.layout == torch.strided)
    return not all(gradient.isfinite().all() for gradient in dense)
