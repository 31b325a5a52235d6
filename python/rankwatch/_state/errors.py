"""Why a commit cannot be saved or resumed from."""

from .._util.errors import UnfixableError


class StateError(UnfixableError):
    """Its text is one line that says what to do."""


class NotKept(StateError, TypeError):
    """A value would not come back as it is, so State() or the commit refuses it."""


class MismatchError(Exception):
    """What was kept does not fit the script's objects. The catcher says where it was kept."""


def one_line(error: BaseException, limit: int = 400) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}..."
