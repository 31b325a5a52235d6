"""Follows ``shrink_group``, which replaces a group by one without some of its ranks."""

import functools
import inspect
from types import ModuleType
from typing import Any

from .. import _native
from .._runtime import delivery
from .._util.patching import wrap
from .lifecycle import _form, _or_unwatched


def install(c10d: ModuleType) -> None:
    wrap(c10d, "shrink_group")(functools.partial(_shrink, c10d))


def _shrink(c10d: Any, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    from . import attach, world

    given = inspect.signature(real).bind(*args, **kwargs).arguments
    here, excluded = world.current, given.get("ranks_to_exclude")
    parent = given.get("group") or c10d.GroupMember.WORLD
    if not (here and _native.is_watched() and parent in here.watched and type(excluded) is list):
        return real(*args, **kwargs)
    old, is_default = here.watched[parent][0], parent is c10d.GroupMember.WORLD
    ranks = [rank for index, rank in enumerate(old.ranks) if index not in excluded]
    if here.rank not in ranks:
        return real(*args, **kwargs)  # torch refuses, and says why.
    name = "" if is_default else "shrunk"
    forming = here.new_group("shrink", "shrunk", ranks, old.timeout)
    with delivery.shield():
        group = _form(forming, False, lambda: real(*args, **kwargs))
        with _or_unwatched():
            if is_default:
                world.current = here = here.shrunk_to(ranks)
                ranks = list(range(len(ranks)))
            timeout = attach.backends_of(group)[0].options._timeout
            # The child inherits the timeout that its parent shows, which is not the real one.
            timeout = old.timeout if timeout == world.NEVER else timeout
            # torch's name for it depends on how many groups this rank is in.
            here.watch(group, name, ranks, timeout, key="shrunk")
    return group
