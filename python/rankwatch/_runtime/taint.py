"""Whether this rank's tensors are in doubt."""

from .. import _native

#: The seconds for which a write waits until the calls before it have been compared.
_CHECK_TIMEOUT = 1.0

_allowed: set[int] = set()


def allow(fault_number: int) -> None:
    _allowed.add(fault_number)


def is_tainted() -> bool:
    info = _native.fault_info()
    if info is None or info[0] in _allowed or _native.policy() == "observe":
        return False
    return _native.is_tainted(info[0])


def may_be_tainted() -> bool:
    """Never waits, and is true wherever ``is_tainted`` could be after ``await_check``."""
    if not _native.is_watched() or _native.policy() == "observe":
        return False
    return _native.has_unchecked_calls() or _native.fault_info() is not None


def await_check() -> None:
    """A backend completes some mismatches with wrong numbers, which only the keepers find."""
    if _native.has_unchecked_calls() and not _native.fault_is_open():
        _native.await_check(_CHECK_TIMEOUT)
