"""A new worker's resume from the hosts' memory. All ranks resume from there, or none does."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..._util.warn import warn_once
from ..disk import from_parts, lineage, saves, votes
from ..errors import MismatchError, StateError
from ..memory import from_memory
from ..memory.contents import Contents
from ..values.resume import Review
from . import compiled
from .fetcher import GoneError
from .local import Agent, Ticket
from .reader import Reader

#: What messages call it.
NAME = Reader.name


class Fetched(NamedTuple):
    """Every rank has what it needs, and nothing is loaded yet."""

    unpacked: from_memory.Unpacked | from_parts.Unpacked
    #: Of the new job.
    origin: str
    is_resized: bool

    def load(self, review: Review) -> None:
        with _fitting():
            self.unpacked.load(review)


def fetch(
    ticket: Ticket, values: dict[str, Any], rank: int, world_size: int, folder: Path | None
) -> Fetched | None:
    """None, with a warning, if the job has to begin as a new one would."""
    if (commit := ticket.commit) is None:  # The agent has said why.
        return None
    fetched, finding = None, ""
    try:
        with contextlib.closing(Agent(ticket)) as agent, _fitting():
            unpacked, origin = _unpack(agent, values, rank, world_size)
            if not ticket.at_hand:
                compiled.load(agent, rank)
        if rank == 0 and folder is not None:
            notes = unpacked.context.get("notes", {})
            finding = _overtaken(folder, lineage.Lineage(commit.job, origin, notes))
        origin = lineage.after_handover(origin, commit.job, commit.key)
        fetched = Fetched(unpacked, origin, world_size != commit.world_size)
    except GoneError as error:
        finding = str(error)
    if finding and world_size > 1 and not votes.are_possible():
        raise StateError(
            f"{finding}, and the other ranks cannot be told. Start the job again, to resume from "
            "its last save. With State() after init_process_group(), it does so by itself."
        )
    if not (finding := votes.agree(commit.key, finding)):
        return fetched
    instead = f"resumes from the newest save in {folder}, if any" if folder else "starts afresh"
    warn_once(f"{finding}. The job {instead}.")
    return None


def _unpack(
    agent: Agent, values: dict[str, Any], rank: int, world_size: int
) -> tuple[from_memory.Unpacked | from_parts.Unpacked, str]:
    if world_size != agent.commit.world_size:
        reader = Reader(agent, rank)
        return from_parts.Unpacked(reader, values, rank, world_size), reader.origin
    slot = agent.slot(rank)
    unpacked = from_memory.Unpacked(Contents(slot.descriptor), values, may_have_moved=True)
    return unpacked, unpacked.origin


def _overtaken(folder: Path, of_commit: lineage.Lineage) -> str:
    """The copies may have lagged, or come from a host that has been away for long."""
    with contextlib.suppress(OSError):
        if of_commit.is_outdated(saves.listed(folder)):
            return "a later commit than the one in the hosts' memory has been saved"
    return ""


@contextlib.contextmanager
def _fitting() -> Iterator[None]:
    try:
        yield
    except MismatchError as mismatch:
        raise StateError(
            f"the commit that the hosts have handed over does not fit this job: {mismatch}. All "
            "hosts must run the same script, with a State that can be resumed at this world size."
        ) from mismatch.__cause__
