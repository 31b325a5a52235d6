"""Errors that more than one layer knows."""


class UnfixableError(RuntimeError):
    """A restart would only meet it again."""
