"""One pass over a loader: how it starts, is written down, and gets back to where it was."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from . import stateful, stateful_workers, workers
from .draws import Draws
from .gaps import Ledger, Pass
from .parts import Attributes, Changes, OwnGenerators, base_of
from .position import Position

#: Plain data, as a commit and a save hold it.
Record = dict[str, Any]
#: The `__iter__` of the loader's class.
Opener = Callable[[Any], Iterator[Any]]


class Source:
    """What a loader carries from epoch to epoch."""

    def __init__(self, loader: Any, generators: dict[str, Any], name: str) -> None:
        self.ledger = Ledger(name)
        self.own = OwnGenerators({"0": loader, "state": generators})
        self.changes = Changes(loader)
        self.keeps_its_position = stateful.keeps_its_position(loader)
        #: A StatefulDataLoader's state and its workers' generators, until an iterator uses them.
        self.loaded: tuple[Any, list[bytes | None]] | None = None
        #: The moment at which persistent workers were started.
        self._started: Record | None = None
        #: Theirs between two epochs, once it is known.
        self._workers: list[bytes] | None = None
        #: The workers that run, if any, are not those of the commit.
        self._is_behind = False

    def moment(self, loader: Any) -> Record:
        # Saves have the generators' states under the key "dice".
        return {"dice": Position([loader], own=self.own).opened, "changes": self.changes.take()}

    def put_back(self, loader: Any, moment: Record) -> None:
        self.put_changes_back(moment["changes"])
        self.put_rng_back(loader, moment)

    def put_rng_back(self, loader: Any, moment: Record) -> None:
        Position([loader], own=self.own).put_back(moment["dice"])

    def has_earlier_epoch(self, then: Attributes) -> bool:
        now = self.changes.built | self.changes.take()
        keys = [key for key in then if key[1] == "epoch" and key in now]
        pairs = [(pickle.loads(now[key]), pickle.loads(then[key])) for key in keys]
        return any(type(one) is type(other) is int and one < other for one, other in pairs)

    def load_stateful(self, loader: Any, state: Any, generators: list[bytes | None]) -> None:
        if not stateful.is_stateful_loader(loader):
            raise ValueError("it was a StatefulDataLoader")
        stateful.load(loader, state, generators)
        if base_of(loader).next_iter_state is not None:
            self.loaded = state, generators

    def put_changes_back(self, changes: Attributes) -> None:
        if self.keeps_its_position:  # torchdata sees to all but `set_epoch`.
            epochs = {k: v for k, v in changes.items() if k[1] == "epoch" and "sampler" in k[0]}
            changes = self.changes.take() | epochs
        self.changes.put_back(changes)

    def _persists(self, loader: Any) -> bool:
        return bool(loader.persistent_workers) and not self.keeps_its_position

    def take_workers(self, loader: Any) -> Record | None:
        """Between two epochs."""
        if not self._persists(loader):
            return None
        iterator = base_of(loader)._iterator
        if self._workers is None and iterator is not None and not self._is_behind:
            self._workers = workers.exchange(iterator, self.changes.built)
        return {"started": self._started, "states": self._workers}

    def load_workers(self, loader: Any, record: Record | None) -> None:
        if record is not None and self._persists(loader):
            self._started, self._workers = record["started"], record["states"]
            self._is_behind = True

    def restart_workers(self, loader: Any, record: Record | None) -> None:
        """Leaves none if the record is from before their start."""
        base = base_of(loader)
        base._iterator = None
        if record and record["states"] is not None and self._persists(loader):
            now = self.moment(loader)
            self.put_back(loader, record["started"] or now)
            base._iterator = base._get_iterator()
            if len(record["states"]) == loader.num_workers:
                workers.exchange(base._iterator, self.changes.built, record["states"])
            self.put_back(loader, now)

    def prepare_workers(self, loader: Any) -> Record | None:
        """Just before an epoch starts. Returns what they are like then."""
        record, base = self.take_workers(loader), base_of(loader)
        if self._is_behind:
            self.restart_workers(loader, record)
        if record is not None and base._iterator is None:
            self._started = self.moment(loader)
        self._workers, self._is_behind = None, False
        return record


class Epoch:
    """A new one, or the one that `record` tells of."""

    def __init__(
        self, loader: Any, opener: Opener, source: Source, record: Record | None = None
    ) -> None:
        self._loader, self._source = loader, source
        source.changes.look_again()
        #: The numbers of the batches that raised an error, which the script has caught.
        self._failed: list[int] = list(record["failed"]) if record else []
        number = record["number"] if record and "number" in record else source.ledger.begin_epoch()
        self.number = source.ledger.running = number
        self._pass = Pass(source.ledger, loader, number, record["taken"] if record else 0)
        if source.keeps_its_position or source.loaded:
            self._open_stateful(opener, record)
        elif record is None:
            self._workers = source.prepare_workers(loader)
            self._note_start(Draws(source.own), 0)
            with self.draws.watching():
                self.iterator = self._pass.open(lambda: opener(loader))
        else:
            self._replay(opener, record)

    def _note_start(self, draws: Draws, taken: int) -> None:
        self.draws, self._changes = draws, self._source.changes.take()
        self._position = Position([self._loader], taken, self._source.own)

    def _open_stateful(self, opener: Opener, record: Record | None) -> None:
        loader, source = self._loader, self._source
        if source.loaded and record is None:
            stateful.end_the_epoch(loader)
        elif record is not None and "changes" in record:
            source.put_changes_back(record["changes"])
        source.loaded, self._workers = None, None
        self._note_start(Draws(source.own, is_needed=False), record["taken"] if record else 0)
        with self.draws.watching(), stateful_workers.reporting(base_of(loader), []):
            self.iterator = self._pass.open(lambda: opener(loader), self.taken)

    def _replay(self, opener: Opener, record: Record) -> None:
        loader, source = self._loader, self._source
        source.load_workers(loader, record["workers"])
        self._workers = source.prepare_workers(loader)
        source.put_changes_back(record["changes"])
        self._note_start(Draws(source.own, record["draws"], record["calls"]), record["taken"])
        if record["is_spent"]:
            self.iterator = iter(())
            self._pass.begin_at(self.taken)
            source.put_changes_back(record["now"]["changes"])
            return

        def open_epoch() -> Iterator[Any]:
            self.iterator = self._pass.open(lambda: opener(loader))
            return map(self._skip, range(record["taken"]))

        with self.draws.watching():
            moments = record["moments"] | {"now": self._position.rng_states()}
            self._position.replay(open_epoch, record["taken"], moments)
        self.draws.stop_repeating()

    def _skip(self, number: int) -> None:
        with contextlib.suppress(Exception if number in self._failed else StopIteration):
            self._pass.next(self.iterator)

    @property
    def taken(self) -> int:
        return self._position.taken

    @property
    def start(self) -> Record:
        return {"dice": self._position.opened, "changes": self._changes, "workers": self._workers}

    @property
    def is_replayed(self) -> bool:
        return self.draws.is_needed

    def next(self) -> Any:
        before = self._position.rng_states() if self.is_replayed else self._position.opened
        try:
            with self.draws.watching():
                batch = self._pass.next(self.iterator)
        except StopIteration:
            raise
        except Exception:
            self._failed.append(self.taken)
            self._position.count(before)
            raise
        self._position.count(before)
        return batch

    def record(self) -> Record:
        record: Record = {"taken": self.taken, "failed": self._failed, "changes": self._changes}
        record["number"] = self.number
        if not self.is_replayed:
            return record
        return record | {
            "moments": self._position.past(),
            "draws": self.draws.log,
            "calls": self.draws.calls,
            "workers": self._workers,
            "is_spent": self.is_spent(),
        }

    def is_spent(self) -> bool:
        """Whether workers that end with the epoch have no task left, so that no replay is due."""
        iterator: Any = self.iterator
        if type(iterator) is type(iter(())):
            return True
        is_passing = hasattr(iterator, "_send_idx") and not self._loader.persistent_workers
        return is_passing and iterator._rcvd_idx == iterator._send_idx


class Look:
    """A look at the data that a resumed script takes a second time. It leaves no trace."""

    def __init__(self, loader: Any, opener: Opener, source: Source, start: Record | None) -> None:
        self._loader, self._opener, self._source = loader, opener, source
        self._position = Position([loader], own=source.own)
        source.changes.look_again()
        self._before = source.changes.take()
        self._after: Attributes | None = None
        self._workers = start["workers"] if start else None
        self._rng_states = start["dice"] if start else self._position.opened
        if start:
            source.put_changes_back(start["changes"])
        self.iterator: Iterator[Any] | None = None

    def next(self) -> Any:
        outer = self._position.rng_states()
        self._position.put_back(self._rng_states)
        try:
            with Draws(self._source.own, is_needed=False).watching():
                return self._first() if self.iterator is None else next(self.iterator)
        finally:
            self._rng_states = self._position.rng_states()
            self._position.put_back(outer)
            self._after = self._source.changes.take()

    def _first(self) -> Any:
        base = base_of(self._loader)
        kept, base._iterator = base._iterator, None
        aside = (
            stateful.set_aside(self._loader) if self._source.loaded else contextlib.nullcontext()
        )
        try:
            with aside:
                self._source.restart_workers(self._loader, self._workers)
                self.iterator = self._opener(self._loader)
                return next(self.iterator)
        finally:
            base._iterator = kept
            self._source.changes.look_again()

    def undo(self) -> None:
        """Takes back its changes to the samplers, and leaves those that the script made since."""
        after, self._after = self._after, None
        if after is not None:
            self._source.changes.look_again()
            now = self._source.changes.take()
            later = {key: value for key, value in now.items() if after.get(key) != value}
            self._source.changes.put_back(self._before | later)
