"""Tells which batches make up the step that a script is in."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .gaps import Ledger, Pass

Batch = tuple[Pass, int]

_STREAM = "the fault came while a batch was loaded, and this loader must load it to get past it"
_OUTSIDE = "the fault came outside a training step"
_AHEAD = "the script takes each batch ahead of its step"


class Step(NamedTuple):
    #: Its batches so far, and those that it has yet to take.
    taken: list[Batch]
    rest: list[Batch]
    #: Why it cannot be left out.
    obstacle: str | None = None
    #: The last commit holds the gradients of its first batches.
    is_begun: bool = False


OUTSIDE = Step([], [], _OUTSIDE)


class Steps:
    """Listens to some loaders. It watches, and has a `tell`, for as long as a replay lasts."""

    def __init__(self, ledgers: list[Ledger]) -> None:
        self.ledgers = ledgers
        self.tell: Callable[[Step], None] | None = None
        self.is_watching = False

    def listen(self) -> None:
        for ledger in self.ledgers:
            ledger.listener = self

    def note_optimizer_step(self) -> None:
        pass

    def note_commit(self) -> None:
        pass

    def loading(self, batches: Pass, number: int) -> None:
        if self.tell is not None:
            step = self._with((batches, number))
            self.tell(step if batches.drops_indices else step._replace(obstacle=_STREAM))

    def took(self, batches: Pass, number: int) -> None:
        raise NotImplementedError

    def finished(self, batches: Pass) -> None:
        raise NotImplementedError

    def _with(self, batch: Batch) -> Step:
        """The step to which a batch belongs that the script has yet to get."""
        raise NotImplementedError


class TrainerSteps(Steps):
    """A trainer says how many batches a step has, and when it begins one."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__([ledger])
        self.size = 1
        self.obstacle: str | None = None
        self._batch: Batch | None = None

    def begin(self, batches: Pass, number: int) -> None:
        """It is about to train on this batch."""
        self._batch = batches, number
        self._tell()

    def end(self) -> None:
        """What follows, such as an evaluation, has nothing to do with the batches."""
        self._batch = None
        self._tell()

    def took(self, batches: Pass, number: int) -> None:
        self._tell()

    def finished(self, batches: Pass) -> None:
        self._tell()

    def _tell(self) -> None:
        if self.tell is not None:
            self.tell(self._with(self._batch) if self._batch else OUTSIDE)

    def _with(self, batch: Batch) -> Step:
        batches, number = batch
        first = number // self.size * self.size
        whole = [(batches, one) for one in range(first, first + self.size)]
        known = max(number + 1, batches.taken) - first
        return Step(whole[:known], whole[known:], self.obstacle)


class ScriptSteps(Steps):
    """A script's step ends with its optimizer's, and has as many batches as most before it had.

    Without an optimizer, it has one batch of each loader.
    """

    def __init__(self, ledgers: list[Ledger], is_ahead: Callable[[], bool]) -> None:
        super().__init__(ledgers)
        self.has_optimizer = False
        self._is_ahead = is_ahead
        #: Since the last commit, and only in a replay.
        self._taken: list[Batch] = []
        #: The epochs that have begun within this step.
        self._begun: list[Pass] = []
        self._has_ended = False

    def note_optimizer_step(self) -> None:
        self.has_optimizer = True
        if self._taken and not self._has_ended:
            self._tell(self._step(self._taken, self._is_begun(), is_whole=True))
        self._end()

    def note_commit(self) -> None:
        self._taken = []

    def _end(self) -> None:
        if any(ledger.in_step for ledger in self.ledgers):
            for ledger in self.ledgers:
                ledger.step_sizes[ledger.in_step] += 1
                ledger.in_step = 0
        self._begun, self._has_ended = [], True

    def _is_full(self, ledger: Ledger) -> bool:
        return not self.has_optimizer and ledger.in_step > 0

    def took(self, batches: Pass, number: int) -> None:
        if not torch.is_grad_enabled():
            self._tell(OUTSIDE)
            return
        if self._is_full(batches.ledger):
            self._end()
        if self._has_ended:
            self._taken, self._has_ended = [], False
        batches.ledger.in_step += 1
        if number == 0:
            self._begun.append(batches)
        if self.tell is not None:
            self._taken.append((batches, number))
            self.tell(self._step(self._taken, self._is_begun()))

    def finished(self, batches: Pass) -> None:
        # A whole epoch with no step is an evaluation, or a pass for statistics.
        if batches in self._begun and self.has_optimizer:
            self._begun.remove(batches)
            batches.ledger.in_step = max(batches.ledger.in_step - batches.taken, 0)
            self._taken = [batch for batch in self._taken if batch[0] is not batches]
        if self.tell is not None:
            taken = [] if self._has_ended else self._taken
            self.tell(self._step(taken, self._is_begun(), is_whole=True))

    def _tell(self, step: Step) -> None:
        if self.tell is not None:
            self.tell(step)

    def _is_begun(self) -> bool:
        return sum(ledger.in_step for ledger in self.ledgers) > len(self._taken)

    def _with(self, batch: Batch) -> Step:
        batches, number = batch
        if not torch.is_grad_enabled():
            return OUTSIDE
        coming = [(batches, one) for one in range(min(batches.taken - 1, number), number + 1)]
        if self._has_ended or self._is_full(batches.ledger):
            return self._step(coming, False)
        return self._step(self._taken + coming, self._is_begun())

    def _size(self, ledger: Ledger) -> int | None:
        if not self.has_optimizer:
            return 1
        return max(ledger.step_sizes, key=ledger.step_sizes.__getitem__, default=None)

    def _step(self, since: list[Batch], is_begun: bool, is_whole: bool = False) -> Step:
        """That of the last of these batches. A scaler may have passed over the steps before it."""
        if not since or self._size(since[-1][0].ledger) == 0:
            return OUTSIDE
        taken: list[Batch] = []
        rest: list[Batch] = []
        for ledger in self.ledgers:
            own, size = [batch for batch in since if batch[0].ledger is ledger], self._size(ledger)
            if own and (size is None or is_begun or (is_whole and size and len(own) % size)):
                taken += own
            elif own and size:
                own = own[(len(own) - 1) // size * size :]
                batches, last = own[-1]
                taken += own
                rest += [(batches, last + 1 + more) for more in range(size - len(own))]
        return Step(taken, rest, _AHEAD if self._is_ahead() else None, is_begun)
