"""Follows the iterators of one loader, and tells which of a resumed script's goes on."""

import itertools
import os
import re
import sys
import threading
import weakref
from types import CodeType
from typing import Any

from torch.utils.data import IterableDataset

from ...._util.warn import warn_once
from ...errors import StateError
from . import counters, gaps, sites, stateful
from .ahead import Ahead
from .epoch import Epoch, Look, Opener, Record, Source
from .sites import Call, Site

_CYCLE = (
    "is read through itertools.cycle, whose copies of the first epoch's batches a resume would "
    "lose. Write a generator instead: `while True: yield from loader`."
)
_THREAD = (
    "is read by another thread than the one that commits, so a resume would skip the batches that "
    "wait in between. Read it in the training loop, and let num_workers load ahead."
)
_LEFT = (
    "had its loop ended right after a commit, and a resume from there would go on with that epoch. "
    "Break before commit() and commit after the loop, or use itertools.islice(loader, count)."
)
_AHEAD = (
    "is read by a generator that stays a batch ahead, which a resume would lose. Move that code "
    "into the __iter__ of a DataLoader subclass, and give State the subclass's loader."
)
_LATE = (
    "is not the loader that State() was given, so a resume would not find it in mid-epoch. Make "
    "one loader before State() and change its sampler or dataset, or commit between epochs."
)
_ROUNDS = (
    "is read in rounds of islice over an endless generator, and a resume at a round's end would "
    "repeat the round. Write `while state.step < end: batch = next(batches)` instead."
)
_DRAWS = (
    "has a sampler or stream that draws at each batch from a generator that the script uses too, "
    "and a resume cannot repeat that many draws. Give it a generator of its own as an attribute, "
    "such as `self.generator = torch.Generator()`."
)


class Batches:
    """What `iter(loader)` gives. After a resume, the first `next` decides what it is."""

    def __init__(self, tracker: "Tracker", loader: Any, opener: Opener, made: Call) -> None:
        self.tracker, self.loader, self.opener, self.made = tracker, loader, opener, made
        self.epoch: Epoch | None = None
        self.look: Look | None = None
        #: Where its first batch was asked for.
        self.asked: Call | None = None
        self.counters: list[Any] = []
        self.is_counted = False
        self.thread: int | None = None
        self.opened_at, self.used_at = next(tracker.clock), -1
        self.is_finished = False
        #: What the last commit kept of it.
        self.committed: Record | None = None

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        tracker = self.tracker
        self.thread, self.used_at = threading.get_ident(), next(tracker.clock)
        tracker.is_used = True
        if self.asked is None and self.epoch is None and (again := tracker.batch_again(self)):
            return again[0]
        if self.asked and self.epoch and self.epoch.taken == 1:
            tracker.notice_ahead(self)
        if self.asked is None:
            if not tracker.begin(self):
                raise StopIteration
        elif self.is_counted and (counters.release(self.counters) or not self.counters):
            tracker.find_counters(self)
        reader = self.epoch or self.look
        assert reader is not None
        try:
            batch = reader.next()
        except StopIteration:
            if not self.is_finished:
                tracker.finish(self)
            raise
        if tracker.ahead and self.epoch:
            tracker.ahead.note(batch)
        return batch

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        reader = vars(self).get("epoch") or vars(self).get("look")
        return getattr(reader and reader.iterator, name)

    def __reduce__(self) -> Any:
        raise TypeError("give State the DataLoader itself, and keep its iterator in a variable")

    def __del__(self) -> None:
        if not self.is_finished and not sys.is_finalizing():
            self.tracker.abandon(self)


class Tracker:
    #: Whether any loader has gone on with its epoch since the resume.
    has_gone_on = False
    #: Where a loader has run out since the last commit, which ends a `zip` of several.
    ended_at: Site | None = None

    def __init__(self, loader: Any, name: str, generators: dict[str, Any], outer: set[CodeType]):
        self.name, self.clock, self._outer = name, itertools.count(), outer
        self.source, self.process = Source(loader, generators, name), os.getpid()
        self.ledger = self.source.ledger
        self._iterators: list[weakref.ref[Batches]] = []
        #: The interrupted epochs that no iterator has gone on with yet, the latest first.
        self._pending: list[Record] = []
        #: Where the script took batches and made no commit, and how the last such look began.
        self._looks: dict[Site, Record] = {}
        self._trained: set[Site] = set()
        self._is_resuming = False
        #: Interrupted epochs that the resumed script has left without asking for a batch.
        self._dropped: list[tuple[Opener, Record]] = []
        self.ahead: Ahead | None = None
        #: Whether the script gave the loader to State only after that was made.
        self.is_late = False
        self._left: Site | None = None
        self._flaw: str | None = None
        #: Whether a batch was asked for since a commit last compared the samplers' lists.
        self.is_used = False
        self._last_opened = -1

    def _alive(self) -> list[Batches]:
        for reference in self._iterators:
            counters.release(getattr(reference(), "counters", []))
        alive = [one for reference in self._iterators if (one := reference()) is not None]
        self._iterators = [weakref.ref(one) for one in alive if not one.is_finished]
        return [one for one in alive if not one.is_finished]

    def open(self, loader: Any, opener: Opener) -> Batches:
        self._undo_looks()
        made = sites.here(self._outer)
        batches = Batches(self, loader, opener, made)
        if self.ledger.gaps:
            gaps.shorten_length(loader, self.ledger)
            if self._pending:
                self.ledger.running = self._pending[0].get("number")
        is_repeat = self._is_resuming and any(
            look["made"] == made.site and not made.is_repeated for look in self._looks.values()
        )
        if not self._pending and not is_repeat:
            self._start(batches, None)
        elif self._pending and not Tracker.has_gone_on and "now" in self._pending[0]:
            # The code above the loop has run again. A generator, though, opens in mid-step.
            is_second = any(one.made == made and not one.asked for one in self._alive())
            if (made.is_for_loop or not made.is_through_generator) and not is_second:
                self.source.put_rng_back(loader, self._pending[0]["now"])
        self._iterators.append(weakref.ref(batches))
        self._last_opened = batches.opened_at
        return batches

    def _undo_looks(self) -> None:
        for batches in self._alive():
            if batches.look:
                batches.look.undo()

    def _start(self, batches: Batches, record: Record | None) -> None:
        self._catch_up(batches.loader)
        batches.epoch = Epoch(batches.loader, batches.opener, self.source, record)
        self._is_resuming = False

    def _drop(self, batches: Batches) -> None:
        """It would have gone on with the epoch of the iterator that the same line had made."""
        for record in self._pending:
            if record.get("made") == batches.made.site:
                self._pending = [other for other in self._pending if other is not record]
                self._dropped.append((batches.opener, record))
                return

    def _catch_up(self, loader: Any) -> None:
        """Persistent workers go on from where a dropped epoch left them."""
        while self._dropped:
            opener, record = self._dropped.pop()
            if record.get("workers"):
                now = self.source.moment(loader)
                Epoch(loader, opener, self.source, record)
                self.source.put_back(loader, now)

    def begin(self, batches: Batches) -> bool:
        """At its first `next`. False if the loop that asks had come to its end."""
        batches.asked = asked = sites.here(self._outer)
        record = None
        if batches.epoch is None:
            self._undo_looks()
            is_own = any(pending["site"] == asked.site for pending in self._pending)
            if not is_own and (asked.site in self._looks or _is_a_peek(batches.made, asked)):
                start = self._looks.get(asked.site)
                batches.look = Look(batches.loader, batches.opener, self.source, start)
                return True
            record = self._claim(asked)
            if record is not None:
                self._check_epoch(record)
                Tracker.has_gone_on = True
            self._start(batches, record)
        self.find_counters(batches)
        if record is not None:
            counters.put_back(batches.counters, record["counts"])
        return not (record and record["ends"])

    def notice_ahead(self, batches: Batches) -> None:
        """At its second `next`."""
        first, second = batches.asked, sites.here(self._outer)
        assert first is not None
        if first.site == second.site:
            if second.inner_depth > first.inner_depth:
                self._flaw = _AHEAD
        elif second.depth > first.depth and not first.is_for_loop:
            self.ahead, batches.asked = Ahead(first), second
            self.find_counters(batches)

    def batch_again(self, batches: Batches) -> list[Any]:
        call = sites.here(self._outer)
        for record in self._pending:
            if "ahead" in record and record["ahead"][0] == call.site:
                self.ahead = Ahead(call)
                return [record["ahead"][1]]
        return []

    def _claim(self, asked: Call) -> Record | None:
        def is_alike(record: Record) -> bool:
            if record["site"] is None:
                return True
            if not (record["is_for_loop"] and asked.is_for_loop):
                return bool(record["is_for_loop"] == asked.is_for_loop)
            return record["site"][0] == asked.site[0] or not asked.knows(record["site"])

        same = [record for record in self._pending if record["site"] == asked.site]
        # Iterators that one line reads, as in a zip, are asked in the order of their making.
        chosen = same[-1] if same else next(filter(is_alike, self._pending), None)
        self._pending = [record for record in self._pending if record is not chosen]
        return chosen

    def _check_epoch(self, record: Record) -> None:
        if self.source.has_earlier_epoch(record.get("changes", {})):
            warn_once(
                f"the script has called set_epoch for {self.name} with an earlier epoch than the "
                "commit's, so it will repeat earlier orders. Count epochs in the State."
            )

    def find_counters(self, batches: Batches) -> None:
        asked = sites.here(self._outer)
        batches.counters.clear()
        found = counters.find(batches, (batches.made.site, asked.site))
        if itertools.cycle in map(type, found):
            self._flaw = _CYCLE
        batches.counters = list(filter(counters.is_counter, found))
        batches.is_counted = bool(batches.counters)
        counts = batches.committed["counts"] if batches.committed else []
        if asked.is_endless and ("islice", 0) in counts:
            self._flaw = _ROUNDS

    def finish(self, batches: Batches) -> None:
        batches.is_finished, batches.is_counted = True, False
        batches.counters.clear()
        Tracker.ended_at = site = sites.here(self._outer).site
        if batches.look:
            batches.look.undo()
        # An iterator that was made elsewhere may be the one that trains, between two commits.
        elif site == batches.made.site:
            self._note_look(batches)
        self._leave_epoch(batches)

    def _leave_epoch(self, batches: Batches) -> None:
        if batches.epoch.number == self.ledger.running if batches.epoch else self._pending:
            self.ledger.running = None

    def abandon(self, batches: Batches) -> None:
        asked, last = batches.asked, batches.committed
        if batches.look:
            batches.look.undo()
        elif batches.epoch is None:
            self._drop(batches)
        elif asked and batches.epoch and last and last["taken"] == batches.epoch.taken:
            would_end = last["ends"] or Tracker.ended_at == asked.site or _counts_on(asked)
            is_spent = last["taken"] == _length(batches.loader)
            if asked.is_for_loop and not (asked.is_endless or would_end or is_spent):
                self._left = asked.site
        else:
            self._note_look(batches)
        self._leave_epoch(batches)

    def _note_look(self, batches: Batches) -> None:
        asked = batches.asked
        if asked and batches.epoch and not asked.is_endless and asked.site not in self._trained:
            self._looks[asked.site] = batches.epoch.start | {"made": batches.made.site}

    def take(self, loader: Any) -> tuple[Any, Record]:
        self._undo_looks()
        for batches in self._alive():
            if not (batches.epoch or batches.look) and sites.is_made_anew(batches.made):
                self._drop(batches)
        self._catch_up(loader)
        running, Tracker.ended_at = self._running(), None
        self._refuse_flaws(running)
        if self.is_used and not (running and all(map(_is_under_way, running))):
            self.is_used = False
            self.source.changes.look_again()
        now = self.source.moment(loader)
        if not self._is_resuming and all(one.epoch or one.look for one in self._alive()):
            self._pending.clear()
        epochs = [self._record(batches, now) for batches in running] + self._pending
        extra: Record = {
            "epochs": epochs,
            "now": now,
            "looks": self._looks,
            "trained": list(self._trained),
            "shape": _shape(loader),
            "ledger": self.ledger.take(),
            "workers": None if epochs else self.source.take_workers(loader),
        }
        latest = running[0].epoch if running else None
        if self.source.loaded:
            state, extra["stateful"] = self.source.loaded
        elif self.source.keeps_its_position or (latest and not latest.is_replayed):
            state, extra["stateful"] = stateful.take(loader, latest and latest.iterator)
            del epochs[1:]
        else:
            state = {"batches": epochs[0]["taken"] if epochs else 0}
        return state, extra

    def _running(self) -> list[Batches]:
        """The iterators that the script may go on with after this commit, the latest first."""
        alive = [batches for batches in self._alive() if batches.epoch]
        running = []
        for batches in alive:
            assert batches.epoch is not None
            last_use = max(batches.used_at, batches.opened_at)
            is_passed = any(other.opened_at > last_use for other in alive)
            asked, taken = batches.asked, batches.epoch.taken
            # A look whose iterator a variable still holds.
            is_look = asked and taken == 1 and not asked.is_for_loop and not batches.committed
            if (
                asked
                and is_look
                and (is_passed or (not asked.is_repeated and self._last_opened > last_use))
            ):
                self._note_look(batches)
            elif not (is_passed and taken == 0) and not sites.is_made_anew(batches.made):
                running.append(batches)
        return sorted(running, key=lambda batches: -batches.opened_at)

    def _record(self, batches: Batches, now: Record) -> Record:
        assert batches.epoch is not None
        asked, counts = batches.asked, counters.take(batches.counters)
        ends = False
        if asked is not None:
            self._trained.add(asked.site)
            self._looks.pop(asked.site, None)
            ends = not asked.is_endless and (
                ("islice", 0) in counts or sites.is_about_to_break(asked)
            )
        batches.committed = batches.epoch.record() | {
            "made": batches.made.site,
            "site": asked and asked.site,
            "is_for_loop": asked and asked.is_for_loop,
            "counts": counts,
            "ends": ends,
            "now": now,
        }
        if self.ahead:
            return batches.committed | self.ahead.record(sites.here(self._outer))
        return batches.committed

    def _refuse_flaws(self, running: list[Batches]) -> None:
        flaw = self._flaw
        for batches in running:
            if batches.thread not in (None, threading.get_ident()):
                flaw = _THREAD
            elif batches.asked and batches.asked.site == self._left:
                flaw = _LEFT
            elif self.is_late:
                flaw = _LATE
            elif batches.epoch and batches.epoch.draws.is_full:
                flaw = _DRAWS
        if flaw is not None:
            raise StateError(f"{self.name} {flaw}")

    def load(self, loader: Any, state: Any, extra: Record) -> None:
        self._pending = [dict(record) for record in extra["epochs"]]
        self._looks, self._trained = dict(extra["looks"]), set(extra["trained"])
        self.ledger.load(extra.get("ledger"))
        self._is_resuming, Tracker.has_gone_on = True, False
        self.source.put_back(loader, extra["now"])
        self.source.load_workers(loader, extra["workers"])
        if "stateful" in extra:
            self.source.load_stateful(loader, state, extra["stateful"])
        elif self._pending and extra["shape"] != _shape(loader):
            self._rescale(extra["shape"], _shape(loader))

    def load_format_1(self, loader: Any, state: Any, generators: list[Any]) -> None:
        """It has a StatefulDataLoader's own state, and nothing on the script's iterators."""
        self._is_resuming = True
        self.source.load_stateful(loader, state, [])
        stateful.set_generators(loader, generators)
        if state:
            self._pending = [{"site": None, "taken": 0, "failed": [], "counts": [], "ends": False}]

    def _rescale(self, then: tuple[int, int], now: tuple[int, int]) -> None:
        warn_once(
            f"{self.name} had batches of {then[0]} from {then[1]} samples, and has batches of "
            f"{now[0]} from {now[1]}. Its epoch goes on after the same number of samples."
        )
        for record in self._pending:
            taken = record["taken"] * then[0] // now[0]
            record.update(taken=taken, counts=[], is_spent=False, calls=0, failed=[], draws={})


def _is_a_peek(made: Call, asked: Call) -> bool:
    """`next(iter(loader))`, which the run that committed may never have come to."""
    is_one_line = made.site == asked.site and not made.is_through_generator
    return is_one_line and "next(iter(" in asked.site[0][1]


def _is_under_way(batches: Batches) -> bool:
    """A sampler shuffles its lists at an epoch's ends, and a replay sees to what lies between."""
    last, epoch = batches.committed, batches.epoch
    return bool(last and last["taken"] and epoch and not epoch.is_spent())


def _counts_on(loop: Call) -> bool:
    """`zip(range(state.done, count), loader)` ends by itself after a resume."""
    return re.search(r"range\([^)]*[,-]", loop.site[0][1]) is not None


def _length(loader: Any) -> int | None:
    try:
        return None if isinstance(loader.dataset, IterableDataset) else len(loader)
    except (TypeError, NotImplementedError):
        return None


def _shape(loader: Any) -> tuple[int, int]:
    """Its batch size and number of samples, as far as it tells them."""
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    is_sized = hasattr(type(loader.dataset), "__len__") and not isinstance(
        loader.dataset, IterableDataset
    )
    return size if isinstance(size, int) else 1, len(loader.dataset) if is_sized else 0
