"""Follows process groups from their creation to their destruction."""

import contextlib
import functools
import inspect
import os
import socket
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .. import _native
from .._runtime import delivery, link, sidecar
from .._util import stacks
from .._util.patching import is_from_a_handler, wrap
from .._util.warn import warn_once

_SERVER_TIMEOUT = 2.0

#: How many default groups this process has begun since each fault.
_begun: Counter[int] = Counter()


def install(c10d: ModuleType) -> None:
    """Called while torch is still being imported, so the rest is imported later."""
    wrap(c10d, "_new_process_group_helper")(functools.partial(_create, c10d))
    wrap(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store")(
        functools.partial(_serve_store, c10d)
    )
    wrap(c10d, "split_group")(functools.partial(_split, c10d))
    wrap(c10d, "destroy_process_group")(functools.partial(_destroy, c10d))
    wrap(c10d, "_abort_process_group")(functools.partial(_destroy, c10d))


@functools.cache
def _attach() -> bool:
    from .._runtime import fault  # noqa: F401  (Importing it later, in a signal handler, would be slow.)
    from . import attach, world

    if attach.watchable_classes():
        attach.on_timeout_change(world.change_timeout)
    return bool(attach.watchable_classes())


def _shown_name(description: str | None, name: str) -> str:
    return name[:8] if description in (None, "undefined") else str(description)


def _epoch() -> str | None:
    """After a warm restart: a name for this attempt that all ranks share."""
    return link.connection.worker_config.epoch if link.connection else None


def _join(backend: object, store: Any, rank: int, size: int) -> bool:
    """Says whether this default group can be watched."""
    from . import peers

    if str(backend) == "mpi":
        warn_once("rankwatch cannot watch the MPI backend, so it runs as on stock PyTorch")
    return str(backend) not in ("mpi", "fake") and peers.join(store, rank, size) and _attach()


def adopt() -> None:
    """Watches the groups that were formed before ``install()``."""
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    if not (sidecar.is_due and c10d.is_initialized() and sidecar.start_if_due()):
        return
    from . import attach, world

    with _or_unwatched():
        # A group's own store is a part of the one that it was formed with.
        store, rank = c10d._get_default_store().underlying_store, c10d.get_rank()
        if not _join(c10d.get_backend(), store, rank, c10d.get_world_size()):
            return
        world.current = here = world.World("0.0", rank)
        _begun[0] += 1
        for group in list(c10d._world.pg_map):
            is_default = group is c10d.GroupMember.WORLD
            name = "" if is_default else _shown_name(group.group_desc, group.group_name)
            with _or_unwatched():
                timeout = attach.backends_of(group)[0].options._timeout
                here.watch(group, name, c10d.get_process_group_ranks(group), timeout)


def _begin_world(c10d: Any, call: inspect.BoundArguments) -> None:
    from . import world

    world.current = None
    given = call.arguments
    rank, size = given["group_rank"], given["group_size"]
    if not _join(given["backend"], given["store"], rank, size):
        return
    _native.await_echo()
    if _native.fault_is_abandoned() and _native.policy() != "observe":
        delivery.raise_fault()
    info = _native.fault_info()
    faults = info[0] + 1 if info and _native.policy() != "observe" else 0
    world.current = world.World(f"{faults}.{_begun[faults]}", rank)
    # torch gives each default group the same keys, and a store can outlive a group or a worker.
    # Only on one host do all ranks agree on how often torchrun has restarted them.
    one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if one_host else "0"
    attempt = _epoch() or attempt
    if faults or _begun[faults] or attempt != "0":
        prefix = f"rankwatch/{attempt}.{world.current.label}"
        given["store"] = c10d.PrefixStore(prefix, given["store"])
    _begun[faults] += 1


def _form(group: _native.Group | None, is_default: bool, create: Callable[[], Any]) -> Any:
    from . import peers

    if group is None:
        return create()
    # With a fault open, nobody else is left to time out an attempt to start again.
    if not group.begin_forming(is_default, not _native.fault_is_open()):
        delivery.raise_fault()
    formed = False
    try:
        result = create()
        formed = True
        return result
    finally:
        group.end_forming(formed)
        if is_default and not formed:
            peers.forget_store()


@contextlib.contextmanager
def _or_unwatched() -> Iterator[None]:
    """Turns a surprise in torch's private names into a warning."""
    try:
        yield
    except Exception as error:
        if delivery.is_fault(error) or is_from_a_handler(error):
            raise
        warn_once(f"this torch is not as expected, so a group is not watched: {error!r}")


def _agent_serves() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _is_initializing() -> bool:
    return any(
        frame.f_code.co_name == "init_process_group" for frame, _ in traceback.walk_stack(None)
    )


def _join_early(c10d: Any, given: dict[str, Any]) -> tuple[_native.Group, Any] | None:
    from . import peers, world

    size, timeout = given["world_size"], given["timeout"]
    serves = given["rank"] == 0 and not _agent_serves()
    if not (serves and size > 1 and peers.place is None):
        return None
    # The real store then shares this one's server.
    shared = {"multi_tenant": True, "use_libuv": given.get("use_libuv", True)}
    try:
        store = sys.modules["torch.distributed"].TCPStore(
            given["hostname"], given["port"], size, True, timeout, False, **shared
        )
    except RuntimeError:
        return None  # The real store fails too, and says why.
    if not (peers.join(c10d.PrefixStore("default_pg", _fresh(c10d, store)), 0, size) and _attach()):
        return None
    return world.World("0.0", 0).new_group("0", "", list(range(size)), timeout), store


def _fresh(c10d: Any, store: Any) -> Any:
    """torchrun's store outlives a warm restart, and so would the old workers' keys."""
    return c10d.PrefixStore(f"rankwatch/{_epoch()}", store) if _epoch() else store


def _await_server(host: str, port: int) -> None:
    """All ranks restart at the same moment, and torch would sleep long after one refusal."""
    deadline = time.monotonic() + _SERVER_TIMEOUT
    while time.monotonic() < deadline and not _native.fault_is_open():
        try:
            return socket.create_connection((host, port), _SERVER_TIMEOUT).close()
        except ConnectionRefusedError:
            time.sleep(0.003)
        except OSError:
            return None


def _serve_store(c10d: Any, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Where rank 0 serves the store, it waits here for all ranks, and so it joins first."""
    is_initializing = _is_initializing()
    if not (sidecar.start_if_due() if is_initializing else _native.is_watched()):
        return real(*args, **kwargs)
    early = None
    with _or_unwatched():
        call = inspect.signature(real).bind(*args, **kwargs)
        given, port = call.arguments, link.connection and link.connection.worker_config.store_port
        if port and is_initializing and not _agent_serves():
            given["port"] = port
            args, kwargs = call.args, call.kwargs
        early = _join_early(c10d, given) if is_initializing else None
        is_restart = _epoch() or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if is_restart and given["rank"] != 0 and not _agent_serves():
            _await_server(given["hostname"], given["port"])
    with delivery.shield():
        return _fresh(c10d, _form(early[0] if early else None, True, lambda: real(*args, **kwargs)))


def _is_split(c10d: Any, given: dict[str, Any]) -> bool:
    """Whether NCCL splits this group off the default one, which takes all ranks of that."""
    default = c10d._get_default_group()
    on_nccl = all(
        "nccl" in str(backend) for backend in (given["backend"], c10d.get_backend(default))
    )
    lazy = getattr(given.get("backend_options"), "lazy_init", False)
    return on_nccl and default.bound_device_id is not None and not lazy


def _is_of_this_job(c10d: Any, given: dict[str, Any]) -> bool:
    """RL trainers call torch's helper themselves, to share a group with an inference server.

    Such a group meets in a store of its own, and its ranks are not the job's.
    """
    lists_its_ranks = len(given["global_ranks_in_group"]) == given["group_size"]
    return lists_its_ranks and _innermost(given["store"]) is _innermost(c10d._get_default_store())


def _innermost(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def _create(c10d: Any, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not sidecar.start_if_due():
        return real(*args, **kwargs)
    from . import peers, world

    call = inspect.signature(real).bind(*args, **kwargs)
    given, is_default, forming = call.arguments, not c10d.is_initialized(), None
    with _or_unwatched():
        if is_default:
            _begin_world(c10d, call)
        here, timeout = world.current, given["timeout"]
        ranks = needed = list(given["global_ranks_in_group"] or range(given["group_size"]))
        name = "" if is_default else _shown_name(given.get("group_desc"), given["group_name"])
        if here and not is_default:
            if not _is_of_this_job(c10d, given):
                here = None
            elif given["group_name"].isdecimal():  # Other names are hashes of the list.
                here.tell_new_group(int(given["group_name"]), ranks)
        if here and not is_default and _is_split(c10d, given):
            needed = list(range(c10d.get_world_size()))
        if here and here.rank in needed:
            forming = here.new_group(given["group_name"], name, needed, timeout)

    after_fault = _native.fault_is_open()
    with delivery.shield():
        result = _form(forming, is_default, lambda: real(*call.args, **call.kwargs))
        if forming and here:
            with _or_unwatched():
                if isinstance(result[0], c10d.ProcessGroup) and result[0] not in here.watched:
                    here.watch(result[0], name, ranks, timeout)
            if is_default:
                peers.read_again()
            if is_default and after_fault and not here.is_cancelled:
                _native.reform()
    return result


def _split(c10d: Any, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    from . import attach, world

    here, forming = world.current, None
    if here is None or not _native.is_watched():
        return real(*args, **kwargs)
    given = inspect.signature(real).bind(*args, **kwargs).arguments
    parent = given.get("parent_pg") or c10d.GroupMember.WORLD
    if parent in here.watched:
        with _or_unwatched():
            ranks = c10d.get_process_group_ranks(parent)
            limit = given.get("timeout") or here.watched[parent][0].timeout
            forming = here.new_group(f"split {parent.group_name}", "split", ranks, limit)
    with delivery.shield():
        group = _form(forming, False, lambda: real(*args, **kwargs))
        if forming and isinstance(group, c10d.ProcessGroup) and group not in here.watched:
            with _or_unwatched():
                name = _shown_name(group.group_desc, group.group_name)
                timeout = attach.backends_of(group)[0].options._timeout
                # A child can inherit the timeout that its parent shows, which is not the real one.
                timeout = limit if timeout == world.NEVER else timeout
                here.watch(group, name, c10d.get_process_group_ranks(group), timeout)
    return group


def _destroy(c10d: Any, real: Any, /, group: Any = None) -> Any:
    from . import peers, world

    here = world.current
    if everything := group is None or group == c10d.GroupMember.WORLD:
        peers.forget_store()
    if here is None or not _native.is_watched():
        return real(group)
    doomed = here.all() if everything else here.watched.get(group, [])
    store = c10d._get_default_store() if c10d.is_initialized() else None
    # In a `finally` block, this runs before the error that ended the script can be seen.
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit) and error.code not in (0, None) and everything:
        _native.tell_exiting(True)
    else:
        own = isinstance(error, Exception | KeyboardInterrupt) and not delivery.is_fault(error)
        for watched in doomed:
            watched.group.announce_destroy(stacks.of_exception(error) if own and error else None)

    with delivery.shield():
        try:
            return real(group)
        finally:
            if here.is_cancelled:
                world.cancelled += [store, *doomed]
            else:
                for watched in doomed:
                    watched.group.forget()
            here.watched.pop(group, None)
            if everything:
                world.current = None
                # A DDP that is freed next joins Gloo's threads, and keeps the GIL that they need.
                _native.await_gloo()
