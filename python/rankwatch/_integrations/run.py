"""The State of one call of `train()` or `fit()`."""

import copy
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .. import _native
from .._runtime import link, sidecar
from .._state.adapters.loaders.steps import Steps
from .._state.compare.review import Training
from .._state.compare.settings import Settings
from .._state.errors import StateError
from .._state.state import State
from .._util.warn import say, warn_once
from .sharding import Sharding

#: Of the keywords and what they hold, which a save keeps.
_FORMAT = 1
#: The settings of each parameter group that a hook may change, and each scheduler's state.
Rates = tuple[list[dict[str, Any]], list[Any]]

_begun = False


def saves() -> bool:
    """Whether there is a --state-dir."""
    connection = link.connection if sidecar.start_if_due() else None
    return connection is not None and connection.worker_config.state_dir is not None


def is_wanted() -> bool:
    """Without restarts or saves, commits would only cost time and memory."""
    return saves() or (_native.is_watched() and _worker_config().followed)


def has_begun() -> bool:
    """Whether the script's first training run, the only one with commits, has begun."""
    return _begun


def can_begin(obstacle: str | None) -> bool:
    """Whether this run is to make commits."""
    global _begun
    if not is_wanted():
        return False
    # Were a later run to take the State over, a restart would load it into the first.
    if _begun:
        obstacle = "only a script's first training run has them"
    _begun = True
    if obstacle:
        warn_once(
            f"the callback makes no commits, because {obstacle}. After a restart or a preemption, "
            "this run starts where the script starts it."
        )
    return not obstacle


def describe(
    read: Callable[[Any], tuple[Settings, Settings]], trainer: Any, step: int, is_seeded: bool
) -> Training:
    """After a fault's restart, the last commit has the settings already."""
    config = _worker_config()
    settings, limits = (
        read(trainer) if config.resume is None or config.checks_settings else ({}, {})
    )
    return Training(settings, limits, step, is_seeded)


def _worker_config() -> _native.WorkerConfig:
    assert link.connection is not None
    return link.connection.worker_config


class Run:
    """Resumes the objects at once, and leaves the trainer's own values in `saved`.

    `limits` say where the run ends, and `batch` counts the samples in one batch of a rank.
    Each of the `names` is a keyword of its own, so that a job of another size loses only those
    that differed by rank.
    """

    def __init__(
        self,
        objects: dict[str, Any],
        sharding: Sharding,
        names: tuple[str, ...],
        training: Training,
        limits: dict[str, Any],
        batch: int | None,
    ) -> None:
        size = dist.get_world_size() if dist.is_initialized() else 1
        self._header: dict[str, Any] = {"format": _FORMAT, "size": size}
        self._header |= {"limits": limits, "batch": batch}
        self._sharding, objects = sharding, sharding.adapt(objects)
        self._optimizers, self._schedulers = objects["optimizers"], objects["schedulers"]
        self._state = State(**objects, run=training, **dict.fromkeys(names))
        self.saved = {name: getattr(self._state, name) for name in names}
        then = None if isinstance(self._state.run, Training) else self._state.run
        self.is_resumed = then is not None
        #: The last commit came after the last epoch, under the same limits.
        self.has_ended = False
        self._last: tuple[int, int, bool] | None = None
        self._objects, self._has_begun, self._has_committed = objects, False, False
        if then is not None:
            self._check(then)
            self._old_size, self._old_batch = then["size"], then.get("batch", batch)
            self.has_ended = then["ended"] and then["limits"] == limits
            self._last = (then["step"], sharding.steps, self.has_ended)
            self._rates = self.take_rates()
            if not dist.is_initialized() or dist.get_rank() == 0:
                say(f"training resumes after step {then['step']}")

    def follow(self, steps: Steps, record: dict[str, Any] | None) -> None:
        """`record` is what the commit has kept of the ledger."""
        steps.ledgers[0].load(record)
        if self._state._committer is not None:
            self._state._committer.follow(self._objects, steps)

    def _check(self, then: dict[str, Any]) -> None:
        if then["format"] != _FORMAT:
            raise StateError(
                f"the save is of the callback's format {then['format']}, and this rankwatch reads "
                f"{_FORMAT}. Use the version that wrote it, or another --state-dir."
            )

    @property
    def is_warm(self) -> bool:
        """A new job goes on after an early stop, since a limit on its time may have caused that."""
        return _worker_config().resume is not None

    @property
    def is_resized(self) -> bool:
        """Whether the samples fall into other batches than before."""
        return (self._old_size, self._old_batch) != (self._header["size"], self._header["batch"])

    def batches_now(self, taken: int, per_step: int) -> int:
        """How many of this job's batches hold the samples that the resumed one had used."""
        if not self.is_resized:
            return taken
        samples = taken * self._old_size * (self._old_batch or 1)
        batches = samples // (self._header["size"] * (self._header["batch"] or 1))
        return int(batches // per_step * per_step)

    def take_rates(self) -> Rates:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        plain = [
            {key: value for key, value in group.items() if isinstance(value, float | tuple)}
            for group in groups
        ]
        return copy.deepcopy((plain, [scheduler.state_dict() for scheduler in self._schedulers]))

    def put_rates_back(self, rates: Rates | None = None) -> None:
        """By default, undoes what hooks did on running a second time for the epoch that resumes."""
        plain, states = rates or self._rates
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        for group, settings in zip(groups, plain, strict=False):
            group.update(settings)
        for scheduler, state in zip(self._schedulers, states, strict=True):
            scheduler.load_state_dict(state)

    def is_due(self, step: int, ended: bool = False) -> bool:
        """The first call only notes where training began."""
        if not self._has_begun:
            self._has_begun = True
            _native.tell_training_begins()
        now = (step, self._sharding.steps, ended)
        if self._last is None and not ended:
            self._last = now
        return self._last != now and not self._sharding.holds_gradients

    def commit(self, step: int, ended: bool, **values: Any) -> None:
        self._last, self._has_committed = (step, self._sharding.steps, ended), True
        vars(self._state).update(values, run={**self._header, "step": step, "ended": ended})
        self._state.commit()

    def close(self) -> None:
        """After the last commit."""
        if self._has_committed and self._state._committer is not None:
            self._state._committer.close()
