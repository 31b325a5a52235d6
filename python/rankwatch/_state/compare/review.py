"""Compares how this job was set up with how the job of a save was, and decides what wins."""

import dataclasses
import json
import zlib
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

from ..._util.warn import warn_once
from ..errors import StateError
from . import settings, weights
from .schedules import Schedules
from .settings import Change, Settings, listing
from .weights import Likeness

#: Stands for the save after `rankwatch restart`.
LAST_COMMIT = "the last commit"


@dataclasses.dataclass
class Training:
    """What a trainer's callback knows of its run. It gives this to State, as the keyword `run`."""

    #: These shape the result.
    settings: Settings
    #: A change to one of these is only pointed out.
    limits: Settings
    #: Of the checkpoint that the script has resumed from itself, or 0.
    checkpoint_step: int
    #: Whether the script had set a seed when it made its model.
    is_seeded: bool


class CheckpointIsNewerError(Exception):
    """The script has loaded a later step than the save's, so the save is not to be loaded."""


class Setup:
    """This job's values as the script has made them."""

    def __init__(self, values: dict[str, Any], rank: int, world_size: int) -> None:
        self.rank = rank
        run = values.get("run")
        self.training = training = run if isinstance(run, Training) else None
        self.schedules = Schedules(values)
        self.tensors = weights.find(values, self.schedules.optimizers.values())
        self.facts: dict[str, Any] = {
            "world size": world_size,
            "fixed": self.schedules.fixed() | (training.settings if training else {}),
            "movable": self.schedules.movable(),
            "defaults": self.schedules.defaults(),
            "limits": training.limits if training else {},
            "plain": {} if training else dict(settings.plain_values(values)),
            "weights": weights.take(self.tensors),
            "is seeded": training.is_seeded if training else weights.is_seeded(),
            "has run": self.schedules.have_run or bool(training and training.checkpoint_step),
        }

    def packed(self) -> bytes:
        """Each commit copies this, and bytes cost it least."""
        return zlib.compress(json.dumps(self.facts).encode(), 1)


class Review:
    """Of a new job's resume. It is called before anything is loaded, and `finish` after."""

    def __init__(
        self, setup: Setup, save: Path | str, values: dict[str, Any], anyway: bool
    ) -> None:
        self._setup, self._save, self._values, self._anyway = setup, save, values, anyway
        self._then: dict[str, Any] | None = None
        self._winning: list[Change] = []
        self._lost_weights = ""
        self.notes: dict[str, Any] = {}
        #: What this job was given in vain, unless it trains on.
        self.ignored: list[str] = []

    def __call__(self, saved: dict[str, Any], context: dict[str, Any]) -> None:
        self.notes = context.get("notes", {})
        training = self._setup.training
        header = saved["run"] if training and isinstance(saved["run"], dict) else {}
        if "setup" in self.notes:
            self._then = json.loads(zlib.decompress(self.notes["setup"]))
            self._compare(self._then, saved, header)
        elif training and header:
            then = {"fixed": header["settings"], "limits": header["limits"]}
            self._compare_settings(settings.plain(then) | {"world size": header["size"]})
        if training and header and training.checkpoint_step > header["step"]:
            warn_once(
                f"the script's checkpoint is at step {training.checkpoint_step}, and {self._save} "
                f"only at step {header['step']}, so training goes on from the checkpoint"
            )
            raise CheckpointIsNewerError

    def _compare(self, then: dict[str, Any], saved: dict[str, Any], header: dict[str, Any]) -> None:
        now = self._setup.facts
        # In a job of another size, every rank has rank 0's notes.
        sizes = then["world size"], now["world size"]
        is_own = sizes[0] == sizes[1] or self._setup.rank == 0
        self._compare_settings(then, self._compare_weights(then, header) if is_own else [])
        # A plain value that training has never changed is a setting, and any other is progress.
        kept = dict(settings.plain_values(saved))
        for change in settings.changes(then["plain"], now["plain"]):
            if kept.get(change.name) != change.then or settings.is_incidental(change.name):
                continue
            if self._anyway and _replace(saved, self._values, change.name.split(".")):
                self._winning.append(change)
            elif not self._anyway and is_own and not settings.Causes([], *sizes).scale(change):
                self.ignored.append(str(change))

    def _compare_weights(self, then: dict[str, Any], header: dict[str, Any]) -> list[str]:
        """Returns a reason to refuse, if there is one."""
        now = self._setup.facts
        likeness, path = weights.compare(then["weights"], now["weights"])
        if likeness is Likeness.SAME or then["has run"] or now["has run"]:
            return []
        if likeness is Likeness.REDRAWN:
            # Seeds often depend on the rank, and shards are drawn apart.
            is_resized = then["world size"] != now["world size"]
            if is_resized or not (then["is seeded"] or now["is seeded"]):
                return []
        reason = f"the starting weights differ, first in {path}"
        has_ended = header.get("ended") and then["limits"] == now["limits"]
        if not self._anyway and header and (has_ended or likeness is Likeness.OTHER):
            return [reason]
        self._lost_weights = reason
        self.ignored += [] if self._anyway else [reason]
        return []

    def _compare_settings(self, then: dict[str, Any], reasons: list[str] | None = None) -> None:
        now = self._setup.facts
        fixed, movable, limits, plain = (
            settings.changes(then.get(kind, {}), now[kind])
            for kind in ("fixed", "movable", "limits", "plain")
        )
        if then.get("has run") or now["has run"]:
            # The values of a checkpoint that the script has loaded are not what it built.
            movable = settings.changes(then.get("defaults", {}), now["defaults"])
        sizes = then["world size"], now["world size"]
        causes = settings.Causes([*fixed, *movable, *limits, *plain], *sizes)
        changed = [*movable, *fixed]
        is_resized = sizes[0] != sizes[1]
        refused = [
            change
            for change in changed
            # Each rank may have been given its own part of the data.
            if not causes.explain(change) and not (is_resized and change.name == "the data")
        ]
        if (refused or reasons) and not self._anyway:
            if self._save == LAST_COMMIT:
                raise StateError(
                    f"the script has other settings than at the last commit: "
                    f"{listing([*refused, *(reasons or [])])}. Undo that, or let the script's "
                    "settings win with --resume-anyway, which `rankwatch restart` takes too."
                )
            what = "the last commit is from another training run" if self._setup.training else ""
            raise StateError(
                f"{what or 'the save is from a job with other settings'}: "
                f"{listing([*refused, *(reasons or [])])}. Run the job as it was, or use another "
                f"--state-dir. To go on from {self._save} with this job's settings, add "
                "--resume-anyway."
            )
        self._winning += [*limits, *changed]

    def finish(self) -> None:
        schedules = self._setup.schedules
        if self._then is None:
            self._finish_old_save()
        if self._lost_weights:
            warn_once(f"{self._lost_weights}. Those of {self._save} replace them.")
        if self._winning:
            schedules.prevail({change.name: change.then for change in self._winning})
            warn_once(
                f"the run that resumes had other limits or settings, and this job's win: "
                f"{listing(self._winning)}"
            )

    def _finish_old_save(self) -> None:
        """Its settings show only in what has been loaded, where training may have moved them."""
        schedules, now = self._setup.schedules, self._setup.facts
        loaded = schedules.fixed() | schedules.movable()
        changed = settings.changes(loaded, now["fixed"] | now["movable"])
        sign = f" Its values win, though {listing(changed)}." if changed else ""
        if self._anyway:
            self._winning, sign = self._winning + changed, ""
        warn_once(
            f"{self._save} is too old to hold its job's settings, so they are not checked.{sign}"
        )


def _replace(saved: Any, live: Any, path: list[str]) -> bool:
    """Puts the script's value at `path` into what is about to be loaded."""
    old, new = settings.fields_of(saved), settings.fields_of(live)
    keys = [key for key in old or () if str(key) == path[0] and key in (new or ())]
    if old is None or new is None or not keys:
        return False
    if path[1:]:
        return _replace(old[keys[0]], new[keys[0]], path[1:])
    if isinstance(saved, MutableMapping):
        saved[keys[0]] = new[keys[0]]
    else:
        object.__setattr__(saved, keys[0], new[keys[0]])  # A dataclass may be frozen.
    return True
