"""Keeps the sums behind an epoch's metrics, on which schedulers and early stopping may act."""

from typing import Any

import torch
from torchmetrics import Metric

from .overrides import Overrides

_SUMS = ("value", "cumulated_batch_size")


class Metrics:
    def __init__(self, trainer: Any, overrides: Overrides) -> None:
        self._latest = trainer._logger_connector._callback_metrics
        self._results = trainer.fit_loop.epoch_loop._results
        modules = trainer.lightning_module.named_modules()
        # A metric that keeps a list of all its inputs would make each commit slower than the last.
        self._objects = {
            name: module
            for name, module in modules
            if isinstance(module, Metric) and all(map(torch.is_tensor, module._defaults.values()))
        }
        #: Sums whose place Lightning only makes when the script logs them again.
        self._waiting: dict[str, dict[str, Any]] = {}
        self._overrides = overrides

    def take(self) -> dict[str, Any]:
        logged = {
            key: {name: getattr(result, name) for name in _SUMS if hasattr(result, name)}
            for key, result in self._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        objects = {
            key: {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}
            for key, metric in self._objects.items()
        }
        return {"latest": dict(self._latest), "logged": self._waiting | logged, "objects": objects}

    def put_back(self, saved: dict[str, Any]) -> None:
        self._latest.update(saved["latest"])
        for key, values in saved["objects"].items():
            for name, value in values.items() if key in self._objects else ():
                setattr(self._objects[key], name, value)
        self._waiting = dict(saved["logged"])
        for key in self._waiting.keys() & self._results.keys():
            self._hand_over(key)
        self._overrides.wrap(self._results, "update_metrics", self._update)
        self._overrides.wrap(self._results, "reset", self._reset)

    def _hand_over(self, key: str) -> None:
        for name, value in self._waiting.pop(key, {}).items():
            setattr(self._results[key], name, value)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self, real: Any, key: str, /, *args: Any, **kwargs: Any) -> Any:
        self._hand_over(key)
        return real(key, *args, **kwargs)

    def _reset(self, real: Any, /, metrics: bool | None = None, fx: str | None = None) -> None:
        if metrics is None and fx is None:  # The epoch is over.
            self._waiting.clear()
        real(metrics=metrics, fx=fx)
