"""What a State's optimizers and schedulers were built with, and how those settings win a resume.

Loading a `state_dict` overwrites the settings along with the progress.
"""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from .settings import Settings, fields_of, is_incidental, plain

#: Of a parameter group: what it holds, and which kernels it takes on this device.
_NO_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "initial_lr"}
#: Of a scheduler: what it counts, and what its optimizer's settings say already.
_PROGRESS = {
    *("last_epoch", "_step_count", "_last_lr", "best", "num_bad_epochs", "cooldown_counter"),
    *("T_cur", "T_i", "_get_lr_called_within_step", "_is_initial", "verbose"),
    *("base_lrs", "lr_lambdas", "_schedulers", "optimizer"),
}
#: The attributes of wrappers, as Accelerate and torchtitan have them.
_WRAPPED = ("optimizer", "optimizers", "scheduler", "schedulers")


class Schedules:
    """Made before anything is loaded."""

    def __init__(self, values: dict[str, Any]) -> None:
        found: dict[int, tuple[str, Any]] = {}
        for name, value in values.items():
            for path, one in _find(value, name):
                found.setdefault(id(one), (path, one))
        self.optimizers = {path: one for path, one in found.values() if isinstance(one, Optimizer)}
        self._schedulers = {
            path: one for path, one in found.values() if not isinstance(one, Optimizer)
        }
        #: The script has loaded a checkpoint of its own, or taken a step.
        self.have_run = any(map(_has_run, self.optimizers.values()))
        self._groups = {
            path: [_copy(_without(group, {"params"})) for group in optimizer.param_groups]
            for path, optimizer in self.optimizers.items()
        }
        self._attributes = {
            id(part): _copy(vars(part))
            for path, scheduler in self._schedulers.items()
            for _, part in _parts(scheduler, path)
        }

    def defaults(self) -> Settings:
        """What the optimizers' constructors were given, which no checkpoint overwrites."""
        return {
            f"{path}.defaults.{key}": plain(value)
            for path, optimizer in self.optimizers.items()
            for key, value in _without(getattr(optimizer, "defaults", {}), _NO_SETTINGS).items()
        }

    def fixed(self) -> Settings:
        """What only the script decides."""
        found: Settings = {}
        for path, scheduler in self._schedulers.items():
            for where, part in _parts(scheduler, path):
                found[f"{where}.class"] = type(part).__name__
                if _is_stock(part):
                    found |= _scheduler_settings(part, where)
        return found

    def movable(self) -> Settings:
        """What training may change too."""
        found: Settings = {}
        for path, optimizer in self.optimizers.items():
            for number, group in enumerate(optimizer.param_groups):
                where = path if len(optimizer.param_groups) == 1 else f"{path}.group {number}"
                for key in _without(group, _NO_SETTINGS):
                    found[f"{where}.{key}"] = plain(_setting(group, key))
        for path, scheduler in self._schedulers.items():
            for where, part in _parts(scheduler, path):
                if not _is_stock(part):
                    found |= _scheduler_settings(part, where)
        return found

    def prevail(self, then: Settings) -> None:
        """After loading, brings back the script's values of the settings that were `then`."""
        changed = set(then)
        for path, optimizer in self.optimizers.items():
            groups = list(zip(optimizer.param_groups, self._groups[path], strict=False))
            for number, (group, built) in enumerate(groups):
                where = path if len(groups) == 1 else f"{path}.group {number}"
                for key in _without(built, _NO_SETTINGS):
                    if f"{where}.{key}" in changed:
                        _prevail_in_group(group, built, key, then[f"{where}.{key}"])
                    elif (name := f"{path}.defaults.{key}") in changed:
                        _prevail_in_group(group, optimizer.defaults, key, then[name])
        replays: dict[int, list[Any]] = {}
        for path, scheduler in self._schedulers.items():
            for where, part in _parts(scheduler, path):
                self._prevail_in_scheduler(part, where, changed)
            replays.setdefault(id(_optimizer_of(scheduler)), []).append((path, scheduler))
        for path, optimizer in self.optimizers.items():
            schedulers = dict(replays.get(id(optimizer), []))
            owners = tuple(f"{owner}." for owner in schedulers)
            rates = (name for name in changed if name.startswith(f"{path}.") and name[-2:] == "lr")
            is_affected = any(rates) or any(name.startswith(owners) for name in changed)
            if schedulers and is_affected and not self.have_run:
                self._replay(path, schedulers)

    def _prevail_in_scheduler(self, scheduler: Any, path: str, changed: set[str]) -> None:
        for key, value in self._attributes[id(scheduler)].items():
            if f"{path}.{_label(scheduler, key)}" in changed:
                setattr(scheduler, key, _copy(value))
        groups = getattr(_optimizer_of(scheduler), "param_groups", [])
        if hasattr(scheduler, "base_lrs") and groups and "initial_lr" in groups[0]:
            scheduler.base_lrs = [_copy(group["initial_lr"]) for group in groups]

    def _replay(self, path: str, schedulers: dict[str, Any]) -> None:
        """Most schedulers work out each rate from the last, so new settings need a new past."""
        parts = [part for where, one in schedulers.items() for _, part in _parts(one, where)]
        if not all(map(_can_replay, parts)):
            return
        steps = [(scheduler, _steps(scheduler)) for scheduler in schedulers.values()]
        for part in parts:
            vars(part).update(_copy(self._attributes[id(part)]))
        groups = self.optimizers[path].param_groups
        for group, built in zip(groups, self._groups[path], strict=False):
            _assign(group, "lr", built["lr"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of steps that the optimizer has not taken.
            for scheduler, count in steps:
                with contextlib.suppress(ValueError):  # OneCycleLR, past a limit that is lower now.
                    for _ in range(count - _steps(scheduler)):
                        scheduler.step()


def _find(value: Any, path: str, depth: int = 5) -> Iterator[tuple[str, Any]]:
    if not depth or isinstance(value, torch.nn.Module | type):
        return
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items if len(value) <= 1000 else ():
            yield from _find(item, path if len(value) == 1 else f"{path}.{key}", depth - 1)
    elif hasattr(type(value), "load_state_dict") and hasattr(value, "__dict__"):
        wrapped = {name: vars(value)[name] for name in _WRAPPED if name in vars(value)}
        is_scheduler = isinstance(value, lr_scheduler.LRScheduler) or (
            list(wrapped) == ["optimizer"] and "sched" in type(value).__name__.lower()
        )
        is_optimizer = isinstance(value, Optimizer) and {"param_groups", "state"} <= set(dir(value))
        if is_scheduler or (is_optimizer and not wrapped):
            yield path, value
        else:
            yield from _find(wrapped, path, depth - 1)


def _parts(scheduler: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, scheduler
    for number, inner in enumerate(getattr(scheduler, "_schedulers", ())):
        yield from _parts(inner, f"{path}.{number}")


def _optimizer_of(scheduler: Any) -> Any:
    optimizer = getattr(scheduler, "optimizer", None)
    return getattr(optimizer, "optimizer", optimizer)


def _is_stock(scheduler: Any) -> bool:
    return bool(type(scheduler).__module__ == lr_scheduler.__name__)


def _can_replay(scheduler: Any) -> bool:
    return _is_stock(scheduler) and not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)


def _steps(scheduler: Any) -> int:
    if hasattr(scheduler, "last_epoch"):
        return int(scheduler.last_epoch)
    return _steps(scheduler._schedulers[0])


def _has_run(optimizer: Any) -> bool:
    """Adagrad has state from the start, with a step of 0."""
    states = (state for state in optimizer.state.values() if isinstance(state, dict) and state)
    return any(plain(state.get("step", 1)) != 0 for state in states)


def _setting(group: dict[str, Any], key: str) -> Any:
    return group.get("initial_lr", group[key]) if key == "lr" else group[key]


def _prevail_in_group(group: dict[str, Any], built: dict[str, Any], key: str, then: Any) -> None:
    now = _setting(built, key)
    if key != "lr":
        _assign(group, key, now)
        return
    # The rate keeps whatever decay it has had.
    rate = plain(group["lr"])
    is_decayed = then and isinstance(rate, float) and isinstance(then, int | float) and rate != then
    _assign(group, "lr", rate / then * plain(now) if is_decayed else now)
    if "initial_lr" in group:
        _assign(group, "initial_lr", now)


def _assign(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):
        group[key].copy_(torch.as_tensor(value))  # A CUDA graph may hold its address.
    else:
        group[key] = _copy(value)


def _scheduler_settings(scheduler: Any, path: str) -> Settings:
    found: Settings = {}
    for key, value in _without(vars(scheduler), _PROGRESS).items():
        name = f"{path}.{_label(scheduler, key)}"
        if isinstance(value, Counter):
            found[name] = plain(sorted(value.elements()))
        elif key == "_schedule_phases":
            found[name] = plain([phase["end_step"] for phase in value])
            found[f"{path}.pct_start"] = round(
                (value[0]["end_step"] + 1) / scheduler.total_steps, 9
            )
        # A scheduler of the script's own may hold the whole command line.
        elif not callable(value) and fields_of(value) is None and not is_incidental(key):
            found[name] = plain(value)
    for function in getattr(scheduler, "lr_lambdas", ()):
        for key, value in _numbers_in(function):
            if type(value) in (int, float):
                # A function's names are free, and a count in it is most often where it ends.
                is_limit = (type(value) is int or value > 10) and "warm" not in key.lower()
                found.setdefault(f"{path}.{key}{' (a limit)' * is_limit}", plain(value))
    return found


def _label(scheduler: Any, key: str) -> str:
    """A name that tells a limit from other counts of steps."""
    if key == "total_iters" and not _decays(scheduler):
        return "total_iters of warmup"
    return "end_steps" if key == "_schedule_phases" else key


def _decays(scheduler: Any) -> bool:
    if isinstance(scheduler, lr_scheduler.LinearLR):
        return bool(scheduler.start_factor > scheduler.end_factor)
    return not isinstance(scheduler, lr_scheduler.ConstantLR)


def _numbers_in(function: Any) -> Iterator[tuple[str, Any]]:
    """What a schedule's function can see, by name. Calling it could have effects."""
    if isinstance(function, functools.partial):
        yield from function.keywords.items()
        return
    if (code := getattr(function, "__code__", None)) is None:
        yield from getattr(function, "__dict__", {}).items()
        return
    seen = {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not bound yet.
            seen[name] = cell.cell_contents
    yield from seen.items()
    for owner in seen.values():
        if not isinstance(owner, torch.nn.Module | type(torch)) and not callable(owner):
            fields = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
            used = (name for name in (*code.co_names, *code.co_consts) if isinstance(name, str))
            yield from ((name, fields[name]) for name in used if name in fields)
    floats = (constant for constant in code.co_consts if type(constant) is float)
    yield from ((f"constant {number}", value) for number, value in enumerate(floats))


def _without(table: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def _copy(value: Any) -> Any:
    """Containers and small tensors are copied, and other objects are shared."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if value.numel() == 1 else value
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if type(value) is list else value
