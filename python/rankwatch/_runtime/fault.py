"""The exception that tells a rank of a fault."""

from pathlib import Path
from typing import Any

from torch.distributed import DistBackendError

from .. import _native
from . import events, taint


class Fault(DistBackendError):  # type: ignore[misc]
    """A rank of this job has failed, and the process groups can no longer be used.

    It carries what this rank first heard. The verdict, which may know more, goes to ``report``.
    """

    __module__ = "rankwatch"

    #: ``cuda_error``, ``exception``, ``died`` and so on.
    kind: str
    #: The ranks to blame. Empty where that is unknown.
    culprits: list[int]
    #: The incident file.
    report: Path

    def __init__(self, *args: object) -> None:
        # Raising in another thread gives Python only the class, so this takes no arguments.
        info = _native.fault_info()
        self._number, self.kind, self.culprits, headline, self.report = info or (
            (0, "declared", [], "", Path())
        )
        self._tainted: bool | None = None if info else False
        super().__init__(*(args or [f"{self.kind}: {headline}"]))
        if info:
            for listener in events.fault_made:
                listener(self._number)

    @property
    def tainted(self) -> bool:
        """Whether this rank's tensors may hold garbage from a cancelled or mismatched call."""
        if self._tainted is None:
            self._tainted = _native.is_tainted(self._number)
        return self._tainted

    def allow_saving(self) -> None:
        """Lets this rank write tensors although it is tainted."""
        taint.allow(self._number)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {**vars(self), "_tainted": self.tainted}
