"""A save from the agents' memory, for a new grouping that ends before it has a commit to save.

The agents have no rendezvous by then, and several may hold a rank. So they settle who writes which
in the state folder, as the keepers' lock does: each writes a claim and then looks for another.
"""

import contextlib
import os
import secrets
import shutil
import time
from concurrent.futures import Future, as_completed
from pathlib import Path

from ... import _native
from ..disk import drafts, outline, saver, saves
from ..disk.lineage import Lineage, SupersededError
from ..errors import StateError
from ..memory.contents import Contents
from .fetcher import in_background
from .held import Memory
from .planning import Commit

#: For the other hosts to come, and for a draft to grow.
_TIMEOUT = 60.0
_PAUSE = 0.05


def save(commit: Commit, slots: dict[int, Memory], folder: Path) -> bool:
    """Returns once the folder has the commit or a later one. True if this host has published it."""
    first = outline.Outline(Contents(slots[min(slots)].descriptor))
    lineage = Lineage(commit.job, first.contents.origin, first.notes)
    try:
        return _Share(commit, folder, lineage).write(slots)
    except OSError as error:
        raise StateError(f"cannot write to {folder}: {error.strerror or error}.") from error


class _Share:
    def __init__(self, commit: Commit, folder: Path, lineage: Lineage) -> None:
        self._commit, self._folder, self._lineage = commit, folder, lineage
        self._claims, self._host = folder / f"{drafts.CLAIMS}{commit.key}", secrets.token_hex(4)
        self._name = f"{commit.job}-{commit.key}"

    def write(self, slots: dict[int, Memory]) -> bool:
        if self._is_saved():
            return False
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._withdraw)
            own = {rank: slot for rank, slot in slots.items() if self._claim(rank)}
            if 0 in own:
                cleanup.callback(_native.SavingLease(self._folder, self._commit.job).release)
                cleanup.callback(shutil.rmtree, self._claims, ignore_errors=True)
            if not self._await_all_claims():
                return False
            self._write_ranks(own)
            if 0 not in own:
                self._await_rank_0()
            return 0 in own

    def _is_saved(self) -> bool:
        found = saves.listed(self._folder)
        try:
            self._lineage.check(found)
        except SupersededError:
            return True
        return any(save.manifest and save.manifest["name"] == self._name for save in found)

    def _claimed(self) -> list[str]:
        """The rank of each claim."""
        with contextlib.suppress(FileNotFoundError):
            return [name.partition("-")[0] for name in os.listdir(self._claims)]
        return []

    def _claim(self, rank: int) -> bool:
        """A host gives way only to one that either wins or will look again."""
        claim = self._claims / f"{rank}-{self._host}"
        while str(rank) not in self._claimed():
            # A host that gives up removes the folder, if that is empty.
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                self._claims.mkdir(parents=True, exist_ok=True)
                claim.write_bytes(b"")
                if self._claimed().count(str(rank)) == 1:
                    return True
                claim.unlink()
            time.sleep(secrets.randbelow(100) / 1000)
        return False

    def _withdraw(self) -> None:
        with contextlib.suppress(OSError):
            for claim in list(self._claims.glob(f"*-{self._host}")):
                claim.unlink()
            self._claims.rmdir()

    def _await_all_claims(self) -> bool:
        """False if the others have made the save without this host."""
        deadline = time.monotonic() + _TIMEOUT
        while missing := set(map(str, range(self._commit.world_size))) - set(self._claimed()):
            if self._is_saved():
                return False
            if time.monotonic() > deadline:
                raise StateError(
                    f"no host has come to {self._folder} with the state of rank "
                    f"{min(map(int, missing))} in {_TIMEOUT:.0f} s."
                )
            time.sleep(_PAUSE)
        return True

    def _write_ranks(self, slots: dict[int, Memory]) -> None:
        """All at once, since they wait for each other. The first error ends the wait."""
        outcomes: dict[int, Future[None]] = {rank: Future() for rank in slots}

        def write(rank: int) -> None:
            place = (rank, self._commit.world_size, self._commit.job, self._name)
            try:
                saver.save(
                    Contents(slots[rank].descriptor), self._folder, *place, after_failure=True
                )
                outcomes[rank].set_result(None)
            except Exception as error:
                is_plain = isinstance(error, StateError)
                outcomes[rank].set_exception(error if is_plain else StateError(repr(error)))

        for rank in slots:
            in_background(write, rank)
        for outcome in as_completed(outcomes.values()):
            outcome.result()

    def _await_rank_0(self) -> None:
        """Some launchers end all hosts when one exits."""
        size, deadline = -1, 0.0
        while "0" in self._claimed():
            before, size = size, sum(draft.size() for draft in drafts.listed(self._folder))
            if size != before:
                deadline = time.monotonic() + _TIMEOUT
            elif time.monotonic() > deadline:
                break
            time.sleep(_PAUSE * 5)
        if not self._is_saved():
            raise StateError(
                f"the host with rank 0's state has not finished the save in {self._folder}."
            )
