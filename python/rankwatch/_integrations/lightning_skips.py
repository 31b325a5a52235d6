"""Leaves steps out of a Lightning `Trainer`'s epochs, which then end sooner than it expects."""

from typing import Any

from .._state import replay
from .._state.adapters.loaders.gaps import Ledger, Pass
from .._state.adapters.loaders.steps import TrainerSteps
from .overrides import Overrides


class Skips:
    """Made before the first epoch's iterator is."""

    def __init__(self, trainer: Any, combined: type, overrides: Overrides) -> None:
        self._trainer, self._epoch = trainer, trainer.fit_loop.epoch_loop
        self.ledger = Ledger("the training data")
        self.steps = TrainerSteps(self.ledger)
        self._batches: Pass | None = None
        #: For the next iterator: the batches that are done, and whether it loads its own place.
        self._resume = 0, False
        replay.prepare(self.steps)
        overrides.wrap(combined, "__iter__", self._open)
        overrides.wrap(combined, "__next__", self._next)
        overrides.wrap(self._epoch, "_should_check_val_fx", self._should_validate)

    def resume_after(self, taken: int, loads_its_place: bool) -> None:
        self._resume = taken, loads_its_place

    def _open(self, real: Any, combined: Any) -> Any:
        if combined is not self._trainer.fit_loop._combined_loader:
            return real(combined)
        (done, loads_its_place), self._resume = self._resume, (0, False)
        loader = combined.flattened[0] if len(combined.flattened) == 1 else combined
        self._batches = Pass(self.ledger, loader, self._trainer.current_epoch, done)
        return self._batches.open(lambda: real(combined), done if loads_its_place else 0)

    def _next(self, real: Any, combined: Any) -> Any:
        if self._batches is None or combined is not self._trainer.fit_loop._combined_loader:
            return real(combined)
        return self._batches.next(combined, real)

    def begin_batch(self, fetcher: Any, number: int) -> None:
        """Raises `StopIteration`, as the loop expects, if the rest of the epoch is left out."""
        assert self._batches is not None
        if self._batches.gaps:
            if fetcher.length is not None:
                whole = len(fetcher.combined_loader)
                fetcher.length = self.ledger.shorten(whole, self._batches.epoch)
                fetcher.done = fetcher.fetched >= fetcher.length
            if fetcher.done and not fetcher.batches:
                self._end_epoch(fetcher)
                raise StopIteration
        self.steps.size = self._trainer.accumulate_grad_batches
        self.steps.begin(self._batches, number)

    def _end_epoch(self, fetcher: Any) -> None:
        """Does what the batch before would have led to, had it been known to be the last."""
        epoch = self._epoch
        if fetcher.length is not None:
            next(fetcher.iterator, None)  # Only so do the last batches show their samples.
        was_validated = epoch.batch_progress.current.ready and epoch._should_check_val_fx(fetcher)
        epoch.batch_progress.is_last_batch = True
        epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if not was_validated:
            stepped = epoch._batches_that_stepped
            with Overrides() as once:
                once.wrap(epoch, "update_lr_schedulers", lambda *_, **__: None)
                epoch.on_advance_end(fetcher)
            epoch._batches_that_stepped = stepped

    def _should_validate(self, real: Any, fetcher: Any) -> bool:
        """Lightning finds an epoch's end by counting up to its full length."""
        trainer, epoch = self._trainer, self._epoch
        is_cut_short = self._batches and self._batches.gaps and epoch.batch_progress.is_last_batch
        if is_cut_short and trainer.val_check_batch == trainer.num_training_batches:
            return bool(epoch._should_check_val_epoch())
        return bool(real(fetcher))
