"""Commits the steps of a Lightning `Trainer`, and takes it back to the last one.

Lightning is never told that it restarts, since it then takes other paths than an undisturbed
run does. It begins the epoch as usual, and is moved to its place just before the first batch.
"""

import copy
import inspect
import sys
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .._state.compare import weights
from .._util.warn import warn_once
from . import run, settings, sharding
from .lightning_metrics import Metrics
from .lightning_skips import Skips
from .overrides import Overrides
from .position import Position

_NAMES = ("progress", "moments", "data", "datamodule", "callbacks", "metrics")
#: After a run that has ended within an epoch, each of these holds two values: that of the end, and
#: that from before the hooks for the epoch's end, from which a longer run goes on.
_TWOFOLD = ("moments", "datamodule", "callbacks", "metrics")
#: The attribute of the trainer's loader that says where its latest iterator stands.
_POSITION = "_rankwatch_position"
#: The trainer's attribute from the set-up of a `fit()` to its end.
_SKIPS = "_rankwatch_skips"


def prepare(trainer: Any, overrides: Overrides) -> None:
    """The first epoch's iterator is made before any hook of the training loop runs."""
    if not run.is_wanted():
        return
    package = type(trainer.fit_loop).__module__.partition(".loops")[0]
    combined = sys.modules[f"{package}.utilities.combined_loader"].CombinedLoader

    def open_epoch(real: Any, loader: Any) -> Any:
        setattr(loader, _POSITION, Position(loader.flattened))
        return real(loader)

    overrides.wrap(combined, "__iter__", open_epoch)
    if not run.has_begun():
        setattr(trainer, _SKIPS, Skips(trainer, combined, overrides))
        overrides.callback(delattr, trainer, _SKIPS)


def begin(trainer: Any, overrides: Overrides) -> bool:
    """Says whether this run makes commits."""
    others = list(_modules_of_callbacks(trainer).values())
    if not run.can_begin(_obstacle(trainer) or sharding.obstacle(trainer.strategy.model, others)):
        return False
    _warn_of_checkpoint_hooks(trainer)
    Loop(trainer, overrides)
    return True


def _obstacle(trainer: Any) -> str | None:
    fit = trainer.fit_loop
    is_known = (
        hasattr(getattr(fit, "_combined_loader", None), _POSITION)
        and hasattr(fit, "on_iteration_done")
        and list(inspect.signature(fit.epoch_loop.advance).parameters) == ["data_fetcher"]
    )
    if not is_known:
        return "it does not know the training loop of this Lightning"
    return None if hasattr(fit._data_fetcher, "batches") else "training_step takes dataloader_iter"


def _warn_of_checkpoint_hooks(trainer: Any) -> None:
    for owner in (trainer.lightning_module, *trainer.callbacks):
        package = getattr(owner.on_load_checkpoint, "__module__", "").partition(".")[0]
        if package not in ("lightning", "pytorch_lightning"):
            warn_once(
                f"commits leave out what {type(owner).__name__}.on_load_checkpoint would load. To "
                "have it resumed, keep it in the state_dict."
            )


def _modules_of_callbacks(trainer: Any) -> dict[str, Any]:
    """Averaged weights, for one, which are not in a callback's `state_dict`."""
    return {
        f"{type(callback).__name__} {name}": value
        for callback in trainer.callbacks
        for name, value in vars(callback).items()
        if isinstance(value, torch.nn.Module) and value is not trainer.lightning_module
    }


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


class Loop:
    def __init__(self, trainer: Any, overrides: Overrides) -> None:
        self._trainer, self._fit = trainer, trainer.fit_loop
        self._epoch = self._fit.epoch_loop
        self._metrics = Metrics(trainer, overrides)
        objects = {
            "model": trainer.lightning_module,
            "optimizers": list(trainer.optimizers),
            "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
            "modules": _modules_of_callbacks(trainer),
        }
        limits = {"max_steps": trainer.max_steps, "max_epochs": trainer.max_epochs}
        step, first_loader = trainer.global_step, self._position.loaders[0]
        training = run.describe(settings.of_lightning, trainer, step, weights.is_seeded())
        # A loader that is made anew may have had another batch size in the epoch that resumes.
        is_steady = not trainer.reload_dataloaders_every_n_epochs
        batch = getattr(first_loader, "batch_size", None) if is_steady else None
        sharded = sharding.Sharding(trainer.strategy.model, self._epoch._should_accumulate)
        self._run = run.Run(objects, sharded, _NAMES, training, limits, batch)
        self._choose_end_or_cut()
        #: The values and the rates from the moment at which a limit cut the epoch short.
        self._cut: tuple[dict[str, Any], run.Rates] | None = None
        self._skips: Skips = getattr(trainer, _SKIPS)
        size = trainer.accumulate_grad_batches
        if sharded.engine is not None and size > 1 and trainer.num_training_batches % size != 0:
            self._skips.steps.obstacle = (
                "DeepSpeed accumulates gradients across the end of an epoch"
            )
        if self._fit._data_fetcher.length is None and all(
            map(_is_stateful, self._position.loaders)
        ):
            self._skips.steps.obstacle = "a commit holds the next batch of a stateful stream"
        self._run.follow(self._skips.steps, (self._run.saved["progress"] or {}).get("ledger"))
        self._is_behind = self._run.is_resumed
        overrides.wrap(self._epoch, "advance", self._advance)
        overrides.wrap(self._fit, "on_advance_end", self._end_epoch)
        overrides.wrap(self._fit, "on_run_end", self._end)
        if self._run.is_resumed:
            self._put_back()
            ended = self._run.has_ended and self._run.is_warm
            trainer.should_stop = ended and self._run.saved["progress"]["should_stop"]

    def _choose_end_or_cut(self) -> None:
        saved, limit = self._run.saved, self._trainer.max_steps
        if cut := (saved["progress"] or {}).get("cut"):
            is_over = 0 <= limit <= cut["step"] or (self._run.has_ended and self._run.is_warm)
            for name in _TWOFOLD:
                saved[name] = saved[name] and saved[name][0 if is_over else 1]
            if not is_over:
                saved["progress"] = cut

    @property
    def _position(self) -> Position:
        position: Position = getattr(self._fit._combined_loader, _POSITION)
        return position

    def _loops(self) -> dict[str, Any]:
        epoch = self._epoch
        return {
            "fit": self._fit,
            "epoch": epoch,
            "automatic": epoch.automatic_optimization,
            "manual": epoch.manual_optimization,
        }

    def _counters(self) -> dict[str, Any]:
        return {
            f"{owner}.{name}": counter
            for owner, loop in self._loops().items()
            for name, counter in vars(loop).items()
            if name.endswith("progress")
        }

    def _commit(self, ended: bool) -> None:
        step = self._trainer.global_step
        if not self._run.is_due(step, ended):
            return
        values = self._values(ended)
        if self._cut is None:
            self._run.commit(step, ended, **values)
            return
        (cut, rates), final_rates = self._cut, self._run.take_rates()
        values |= {name: [values[name], cut[name]] for name in _TWOFOLD} | {"data": cut["data"]}
        values["progress"]["cut"] = cut["progress"] | {"step": step}
        self._run.put_rates_back(rates)
        self._run.commit(step, ended, **values)
        self._run.put_rates_back(final_rates)

    def _values(self, ended: bool) -> dict[str, Any]:
        trainer, position, fetcher = self._trainer, self._position, self._fit._data_fetcher
        progress = {
            "counters": {name: counter.state_dict() for name, counter in self._counters().items()},
            "stepped": self._epoch._batches_that_stepped,
            "reloaded": self._fit._last_train_dl_reload_epoch,
            "should_stop": bool(trainer.should_stop),
            "taken": None if ended else position.taken,
            "ledger": self._skips.ledger.take(),
        }
        data = None
        if all(map(_is_stateful, position.loaders)) and not ended:
            data = (
                [loader.state_dict() for loader in position.loaders],
                fetcher.batches,
                fetcher.done,
            )
        return {
            "progress": progress,
            "moments": position.moments(),
            "data": data,
            "datamodule": trainer.datamodule.state_dict() if trainer.datamodule else None,
            "callbacks": {one.state_key: one.state_dict() for one in trainer.callbacks},
            "metrics": self._metrics.take(),
        }

    def _put_back(self) -> None:
        trainer, saved = self._trainer, self._run.saved
        for name, counter in self._counters().items():
            counter.load_state_dict(saved["progress"]["counters"][name])
        self._epoch._batches_that_stepped = saved["progress"]["stepped"]
        # The script may have resumed from a checkpoint of its own as well.
        for loop in (*self._loops().values(), self._epoch.val_loop):
            loop.on_iteration_done()
        if saved["datamodule"]:
            trainer.datamodule.load_state_dict(copy.deepcopy(saved["datamodule"]))
        for callback in trainer.callbacks:
            if state := (saved["callbacks"] or {}).get(callback.state_key):
                state = copy.deepcopy(state)
                if "patience" in state and hasattr(callback, "stopping_threshold"):
                    state["patience"] = callback.patience  # It is a limit, so the script's wins.
                callback.load_state_dict(state)

    def _catch_up(self, fetcher: Any) -> None:
        trainer, saved = self._trainer, self._run.saved
        self._put_back()
        self._run.put_rates_back()
        trainer.should_stop = saved["progress"]["should_stop"]  # It may wait for `min_epochs`.
        self._fit._last_train_dl_reload_epoch = saved["progress"]["reloaded"]
        if saved["metrics"]:
            self._metrics.put_back(saved["metrics"])
        before, position = saved["progress"]["taken"], self._position
        taken = self._run.batches_now(before, trainer.accumulate_grad_batches)
        current = self._epoch.batch_progress.current
        if taken != before:
            vars(current).update(dict.fromkeys(vars(current), taken))
        loads_its_place = bool(saved["data"]) and not self._run.is_resized
        self._skips.resume_after(taken, loads_its_place)
        if loads_its_place:
            self._load_data(fetcher, *saved["data"])
            position.taken = taken
            position.put_back(saved["moments"]["now"])
        else:
            position.replay(lambda: iter(fetcher), taken, saved["moments"])
        setattr(self._fit._combined_loader, _POSITION, position)
        if fetcher.length is not None:
            fetcher.fetched = current.ready

    def _load_data(self, fetcher: Any, states: list[Any], ahead: list[Any], done: bool) -> None:
        for loader, state in zip(self._position.loaders, states, strict=True):
            loader.load_state_dict(state)
        # The fetcher's own `__iter__` would load one more batch ahead.
        fetcher.iterator = iter(self._fit._combined_loader)
        fetcher.batches, fetcher.done = ahead, done

    def _advance(self, real: Any, fetcher: Any) -> None:
        if self._is_behind and self._run.saved["progress"]["taken"] is not None:
            self._catch_up(fetcher)
        self._is_behind, self._cut = False, None
        self._commit(ended=False)
        position, progress = self._position, self._epoch.batch_progress.total
        self._skips.begin_batch(fetcher, position.taken)
        before, ready = position.rng_states(), progress.ready
        real(fetcher)
        if progress.ready > ready:
            position.count(before)
        self._skips.steps.end()

    def _end_epoch(self, real: Any) -> None:
        """Lightning ends an epoch that a limit has cut short as it ends a whole one."""
        if not self._is_behind and not self._epoch._num_ready_batches_reached():
            values = self._values(ended=False)
            values = pytree.tree_map_only(torch.Tensor, lambda one: one.detach().clone(), values)
            if self._fit._can_stop_early:
                values["progress"]["should_stop"] = False
            self._cut = values, self._run.take_rates()
        real()

    def _end(self, real: Any) -> None:
        saved = self._run.saved
        if not self._is_behind:
            self._commit(ended=True)
            self._run.close()
        else:
            if saved["metrics"]:
                self._metrics.put_back(saved["metrics"])
            if saved["moments"]:
                self._position.put_back(saved["moments"]["now"])
        real()
