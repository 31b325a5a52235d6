"""``State``: what a job resumes from."""

import sys
from typing import TYPE_CHECKING, Any

from .. import _native
from .._runtime import api, edits, sidecar

if TYPE_CHECKING:
    from .adapters.loaders import Strays
    from .commits import Committer
    from .values.variables import Variables

_made = False


class State:
    """Holds its keywords as attributes, and resumes them from the last commit if there is one.

    A value is anything with ``state_dict`` and ``load_state_dict``, or that can be pickled.
    The random generators are kept too. Make it once, on every rank, after the objects in it.
    """

    __module__ = "rankwatch"
    _committer: "Committer | None" = None
    _variables: "Variables | None" = None
    _strays: "Strays | None" = None

    def __init__(self, /, **values: Any) -> None:
        global _made
        for name in values:
            if name == "commit" or name.startswith("_"):
                raise TypeError(f"State cannot have a value named {name}: choose another name")
        sidecar.start_if_due()
        if api.is_watched():
            if _made:
                raise RuntimeError("a process has one State: put all values in the first")
            from . import standby
            from .adapters import loaders
            from .commits import Committer
            from .values.variables import Variables

            standby.wait_if_ahead()
            caller, steps = sys._getframe(1), None
            # The callbacks keep their trainer's counters and its place in the data themselves.
            if not str(caller.f_globals.get("__name__")).startswith("rankwatch._integrations"):
                self._variables, self._strays = Variables(caller, values), loaders.Strays()
                steps = loaders.follow(values)
            self._committer = Committer(values)
            if steps is not None:
                self._committer.follow(values, steps)
            _made = True
        vars(self).update(values)

    def commit(self) -> None:
        """Makes the values, as they are now, what the job resumes from. Every rank must call it.

        Raises ``Fault`` if there is one, and ``SystemExit(143)`` where the job stops, as for a
        preemption or ``rankwatch restart``.
        """
        if self._committer is not None and _native.is_watched():
            values = self._values()
            if self._variables is not None:
                self._variables.check(values)
            edits.answer_any_request()
            self._committer.commit(values)
            if self._strays is not None:
                self._strays.check(values)

    def _values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "commit":
            raise AttributeError("State cannot have a value named commit: choose another name")
        if self._variables is not None:
            from .adapters import loaders

            self._variables.assigned(name)
            loaders.follow_late(name, value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as a data-loader worker may get, has the values and makes no commits."""
        return self._values()

    def __repr__(self) -> str:
        return f"<rankwatch.State of {', '.join(self._values()) or 'nothing'}>"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
