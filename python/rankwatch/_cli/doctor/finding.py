"""One line of the doctor's output."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    #: With a `failed` one, the job would not be watched, or the host is unhealthy.
    grade: Literal["ok", "warning", "failed"]
    topic: str
    text: str
    advice: str = ""

    def __str__(self) -> str:
        line = f"{self.grade:8}{self.topic:10}{self.text}"
        return f"{line}\n{'':18}{self.advice}" if self.advice else line
