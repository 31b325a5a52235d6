"""Commits the steps of a Hugging Face `Trainer`, and takes it back to the last one."""

import inspect
import pickle
import time
from collections.abc import Iterable, Iterator
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from .._state.adapters.loaders.gaps import Ledger, Pass
from .._state.adapters.loaders.steps import TrainerSteps
from . import run, settings, sharding
from .overrides import Overrides
from .position import Position

_EPOCH_ARGUMENTS = {
    "epoch",
    "epochs_trained",
    "resume_from_checkpoint",
    "start_time",
    "steps_in_epoch",
    "steps_trained_in_current_epoch",
    "train_dataloader",
}
#: Of `TrainerState`. The rest of it follows from the arguments.
_PROGRESS = ("epoch", "global_step", "num_input_tokens_seen", "total_flos")
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")
#: Of the trainer: what its next log is made from.
_SUMS = (
    "_tr_loss",
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
    "current_flos",
)
_NAMES = ("progress", "best", "place", "moments", "history", "sums", "seconds", "callbacks")
#: The trainer's attribute while a `Loop` has wrapped it.
_LOOP = "_rankwatch_loop"


def begin(trainer: Any, is_seeded: bool) -> None:
    if loop := vars(trainer).get(_LOOP):
        loop.close()  # Its run failed before the first epoch.
    if not run.can_begin(_obstacle(trainer) or sharding.obstacle(trainer.model_wrapped, [])):
        return
    # A checkpoint that the script resumes from may leave no epoch in which to redo a step.
    if trainer.state.global_step < trainer.state.max_steps:
        Loop(trainer, is_seeded)


def _obstacle(trainer: Any) -> str | None:
    epoch = getattr(transformers.Trainer, "_run_epoch", None)
    if epoch is None or not set(inspect.signature(epoch).parameters) >= _EPOCH_ARGUMENTS:
        return f"it does not know the training loop of transformers {transformers.__version__}"
    if type(trainer)._inner_training_loop is not transformers.Trainer._inner_training_loop:
        return f"{type(trainer).__name__} has a training loop of its own"
    if trainer.state.is_hyper_param_search:
        return "this is a trial of a search"
    return "auto_find_batch_size is set" if trainer.args.auto_find_batch_size else None


def _picked(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


class Loop:
    """Takes the epochs over, since the trainer has chosen its first before any callback runs."""

    def __init__(self, trainer: Any, is_seeded: bool) -> None:
        self._trainer = trainer
        objects = {
            "model": trainer.model,
            "optimizers": [getattr(trainer.optimizer, "optimizer", trainer.optimizer)],
            "schedulers": [trainer.lr_scheduler],
            "scaler": trainer.accelerator.scaler,
        }
        limits = _picked(trainer.args, ("max_steps", "num_train_epochs"))
        step = trainer.state.global_step
        training = run.describe(settings.of_huggingface, trainer, step, is_seeded)
        accelerator, batch = trainer.accelerator, trainer.args.train_batch_size
        sharded = sharding.Sharding(trainer.model_wrapped, lambda: not accelerator.sync_gradients)
        self._run = run.Run(objects, sharded, _NAMES, training, limits, batch)
        self._ledger = Ledger("the training data")
        self._steps = TrainerSteps(self._ledger)
        self._steps.size = trainer.args.gradient_accumulation_steps
        if trainer.args.ignore_data_skip:
            self._steps.obstacle = "ignore_data_skip makes a replay take other batches"
        self._run.follow(self._steps, (self._run.saved["place"] or {}).get("ledger"))
        self._history = (0, pickle.dumps([]))
        #: When training would have begun, had it taken no break.
        self._began = time.time() - (self._run.saved["seconds"] or 0)
        self._is_behind = self._run.is_resumed
        self._overrides = Overrides()
        self._overrides.wrap(trainer, "_run_epoch", self._run_epochs)
        setattr(trainer, _LOOP, self)
        self._overrides.callback(delattr, trainer, _LOOP)
        if self._run.is_resumed:
            self._put_back()
            # The first of each belongs to an epoch or a start that is past.
            self._skip_once(trainer.callback_handler, "on_epoch_begin", trainer.control)
            if trainer.args.eval_on_start:
                self._skip_once(trainer, "_evaluate", {})

    def close(self) -> None:
        self._overrides.close()

    def _skip_once(self, owner: Any, name: str, result: Any) -> None:
        once = self._overrides.enter_context(Overrides())

        def skip(*_: Any, **__: Any) -> Any:
            once.close()
            return result

        once.wrap(owner, name, skip)

    def _stateful_callbacks(self) -> dict[str, Any]:
        found = [
            callback
            for callback in self._trainer.callback_handler.callbacks
            if isinstance(callback, ExportableState)
        ]
        return {
            f"{type(callback).__name__} {number}": callback for number, callback in enumerate(found)
        }

    def _commit(self, ended: bool) -> None:
        trainer, state = self._trainer, self._trainer.state
        if not self._run.is_due(state.global_step, ended):
            return
        if len(state.log_history) != self._history[0]:
            self._history = (len(state.log_history), pickle.dumps(state.log_history))
        self._run.commit(
            state.global_step,
            ended,
            progress=_picked(state, _PROGRESS),
            best=_picked(state, _BEST),
            place={
                "epoch": self._epoch,
                "taken": self._position.taken,
                "ledger": self._ledger.take(),
            },
            moments=self._position.moments(),
            history=self._history[1],
            sums=_picked(trainer, _SUMS),
            seconds=time.time() - self._began,
            callbacks={
                name: callback.state() for name, callback in self._stateful_callbacks().items()
            },
        )

    def _put_back(self) -> None:
        trainer, saved = self._trainer, self._run.saved
        vars(trainer.state).update(saved["progress"], **saved["best"] or {})
        trainer.state.log_history = pickle.loads(saved["history"] or self._history[1])
        step = trainer.state.global_step
        afresh = {"_globalstep_last_logged": step, "_initial_global_step": step}
        vars(trainer).update(saved["sums"] or afresh)
        for name, callback in self._stateful_callbacks().items():
            vars(callback).update((saved["callbacks"] or {}).get(name, {}).get("attributes", {}))

    def _run_epochs(self, real: Any, /, **given: Any) -> None:
        trainer = self._trainer
        with self._overrides:
            self._overrides.wrap(trainer, "get_batch_samples", self._get_batches)
            self._overrides.wrap(trainer, "_maybe_log_save_evaluate", self._after_step)
            if self._run.is_resumed:
                given["start_time"] = self._began
                self._count_earlier_time()
            if self._has_ended():
                if moments := self._run.saved["moments"]:
                    Position([]).put_back(moments["now"])
            else:
                self._train(real, self._resumed(given) if self._run.is_resumed else given)
        trainer.control.should_training_stop = True

    def _has_ended(self) -> bool:
        state = self._trainer.state
        is_done = state.global_step >= state.max_steps
        return self._run.is_resumed and (is_done or (self._run.has_ended and self._run.is_warm))

    def _count_earlier_time(self) -> None:
        once, began = Overrides(), self._began

        def finalize(real: Any, trial: Any, samples: int, start_time: float) -> Any:
            once.close()
            return real(trial, samples, began)

        once.wrap(self._trainer, "_finalize_training", finalize)

    def _resumed(self, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments with which the trainer counts as it does after a checkpoint of its own."""
        args, place = self._trainer.args, self._run.saved["place"]
        taken = self._run.batches_now(place["taken"], args.gradient_accumulation_steps)
        self._overrides.wrap(self._trainer, "_load_rng_state", lambda *_: None)
        return given | {
            "epoch": place["epoch"],
            "epochs_trained": place["epoch"],
            "steps_trained_in_current_epoch": 0 if args.ignore_data_skip else taken,
            "resume_from_checkpoint": "rankwatch",
        }

    def _train(self, run_epoch: Any, given: dict[str, Any]) -> None:
        trainer, first = self._trainer, given["epoch"]
        # Steps that are left out do not count towards `max_steps`.
        extra = len(self._ledger.skips) if trainer.args.max_steps > 0 else 0
        for self._epoch in range(first, trainer.state.num_train_epochs + extra):
            if self._epoch > first or self._run.is_resumed:
                begin = trainer.callback_handler.on_epoch_begin
                trainer.control = begin(trainer.args, trainer.state, trainer.control)
            is_continued = self._epoch == given["epochs_trained"]
            taken = given["steps_trained_in_current_epoch"] if is_continued else 0
            loader = given["train_dataloader"]
            self._position = Position([loader], taken)
            self._batches = Pass(self._ledger, loader, self._epoch, taken, opens=False)
            self._batches.begin_at(taken)
            self._replayed: Iterator[Any] | None = None
            length = self._ledger.shorten(given["steps_in_epoch"], self._epoch)
            run_epoch(**given | {"epoch": self._epoch, "steps_in_epoch": length})
            if self._batches.gaps and not self._position.taken:
                trainer.control.should_training_stop = False  # It takes the data to be empty.
            self._catch_up()  # If the epoch had no batch left.
            if trainer.control.should_training_stop:
                break
        if hasattr(self, "_position"):
            self._commit(ended=True)
            self._run.close()

    def _catch_up(self) -> None:
        if self._is_behind:
            self._is_behind = False
            position, moments = self._position, self._run.saved["moments"]
            self._replayed = position.replay(self._open_epoch, position.taken, moments)

    def _open_epoch(self) -> Iterator[Any]:
        loader: Iterable[Any] = self._position.loaders[0]
        sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for owner in (loader, sampler):
            if set_epoch := getattr(owner, "set_epoch", None):
                set_epoch(self._epoch)
        return self._batches.over(self._batches.open(lambda: iter(loader)))

    def _get_batches(self, real: Any, iterator: Iterator[Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_behind:
            self._put_back()
            self._run.put_rates_back()
            self._catch_up()
        self._commit(ended=False)
        self._steps.begin(self._batches, self._position.taken)
        iterator = self._batches.over(iterator) if self._replayed is None else self._replayed
        return real(self._counted(iterator), *args, **kwargs)

    def _after_step(self, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._steps.end()
        return real(*args, **kwargs)

    def _counted(self, iterator: Iterator[Any]) -> Iterator[Any]:
        before = self._position.rng_states()
        for batch in iterator:
            self._position.count(before)
            yield batch
            before = self._position.rng_states()
