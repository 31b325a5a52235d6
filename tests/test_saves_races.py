"""Both sides of a partition save at once, or one comes back late. The later commit stays latest."""

import functools
import itertools
import os
import random
import signal
import sys
import time
from typing import NamedTuple

import pytest
import torch
from rankwatch import _native
from rankwatch._state.disk import drafts, lineage, restore, retention, saver, saves
from rankwatch._state.errors import StateError
from support.jobs import eventually
from support.slots import Forked, Slots
from test_saves_faults import contents, mount_like, mount_tmpfs, step_in

CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "open")


class Job(NamedTuple):
    name: str
    origin: str = ""
    starts: int = 0

    def save(self, folder, step, rank=0, size=1, side="", keep=2):
        values = {"step": step, "rows": torch.full((50_000,), float(step + rank))}
        slots = Slots(origin=self.origin).commit(values, commits=step, starts=self.starts)
        saver.save(slots.contents, folder, rank, size, self.name, f"{step}{side}", keep)
        slots.close()


OLD = Job("old")
REGROUPED = Job("new", lineage.after_handover("", "old", "commit"), 1)
REQUEUED = Job("new", "old/10", 1)
#: torchrun's next attempt has the name of the one before.
RETRIED = Job("old", "old/10", 1)


def latest_step(folder):
    """What a resume finds, which must be what `latest` names."""
    link = folder / "latest"
    name = os.readlink(link) if link.is_symlink() else link.read_text().strip()
    step = step_in(folder, saves.read_manifest(folder / name)["world_size"])
    assert saves.read_manifest(folder / name)["commits"] == step
    return step


def on_mount(mount, work, *arguments):
    def main():
        saver._DEFERENCE = 0.01
        mount_like(mount)
        return work(*arguments)

    return Forked(main)


def frozen_at(nth, folder, mount, work):
    """A process that has stopped before its nth change to the folder, or None if it made fewer."""

    def main():
        def hook(event, arguments):
            is_read = event == "open" and arguments[1] != "w"
            if event in CHANGES and not is_read and next(count) == nth:
                os.kill(os.getpid(), signal.SIGSTOP)

        count = itertools.count()
        sys.addaudithook(hook)
        work(folder)

    child = on_mount(mount, main)
    status = os.waitid(os.P_PID, child.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    if status.si_code == os.CLD_STOPPED:
        return child
    assert child.outcome() == (None, None)
    return None


def thaw(child):
    os.kill(child.process.pid, signal.SIGCONT)
    return child.outcome()[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("later", "mount"),
    [(REGROUPED, "disk"), (OLD, "disk"), (REQUEUED, "no renames")],
    ids=["regrouped", "same", "requeued"],
)
def test_a_saver_that_wakes_at_any_point_harms_no_later_save(later, mount, tmp_path):
    for nth in itertools.count():
        OLD.save(folder := tmp_path / str(nth), 10)
        straggler = frozen_at(nth, folder, mount, lambda folder: OLD.save(folder, 20, keep=1))
        if straggler is None:
            break
        try:
            for step in (30, 40):
                later.save(folder, step)
            newer = [contents(save.path) for save in saves.listed(folder)[-2:]]
        finally:
            error = thaw(straggler)
        assert error is None or "left alone" in error or "gave up" in error, error
        assert [contents(save.path) for save in saves.listed(folder)[-2:]] == newer
        assert latest_step(folder) == 40
    assert nth > 15


@pytest.mark.parametrize("mount", ["disk", pytest.param("no renames", marks=pytest.mark.slow)])
def test_a_straggler_that_saves_at_any_point_does_not_stop_a_later_save(mount, tmp_path):
    for nth in itertools.count():
        OLD.save(folder := tmp_path / str(nth), 10)
        later = frozen_at(nth, folder, mount, lambda folder: REQUEUED.save(folder, 30))
        if later is None:
            break
        try:
            on_mount(mount, OLD.save, folder, 20).outcome()
            assert step_in(folder) in (20, 30)
        finally:
            assert thaw(later) is None
        assert latest_step(folder) == 30
    assert nth > 15


@pytest.mark.parametrize("mount", ["disk", pytest.param("no renames", marks=pytest.mark.slow)])
def test_both_sides_of_a_partition_save_at_once(mount, tmp_path, capfd):
    def dawdle(seed, *details):
        chance = random.Random(seed)
        sys.addaudithook(lambda event, _: event in CHANGES and time.sleep(chance.random() / 300))
        OLD.save(*details)

    for seed in range(6):
        OLD.save(folder := tmp_path / str(seed), 10)
        steps = {"left": 20, "right": 20 + seed % 2}
        savers = [
            on_mount(mount, dawdle, f"{seed}{side}{rank}", folder, step, rank, 2, side)
            for side, step in steps.items()
            for rank in range(2)
        ]
        assert [one.outcome() for one in savers] == [(None, None)] * 4
        assert latest_step(folder) == steps["right"]
        assert not list(folder.glob(".*"))
    assert "rankwatch" not in capfd.readouterr().err


@pytest.mark.parametrize("later", [REGROUPED, REQUEUED, RETRIED])
def test_a_job_and_the_one_that_it_replaced(later, tmp_path, capfd):
    OLD.save(tmp_path, 10)
    OLD.save(tmp_path, 25)  # A cut-off host's, which the later job has not resumed from.
    later.save(tmp_path, 20)
    assert "commit 20 is not saved, since" in capfd.readouterr().err
    assert latest_step(tmp_path) == 25
    later.save(tmp_path, 26)
    before = contents(tmp_path)
    with pytest.raises(StateError, match="left alone"):
        OLD.save(tmp_path, 99, keep=1)
    assert (contents(tmp_path), latest_step(tmp_path)) == (before, 26)


def test_a_cut_off_host_leaves_a_folder_that_another_job_has_read(tmp_path):
    OLD.save(tmp_path, 10)
    straggler = frozen_at(12, tmp_path, "disk", lambda folder: OLD.save(folder, 20))
    drafts.sweep_all(tmp_path)
    assert "gave up" in thaw(straggler)

    def save_beside_a_lease():
        lease = _native.SavingLease(tmp_path, "other")
        eventually(lambda: list(tmp_path.glob(".lock/*")), "the lease")
        with pytest.raises(StateError, match="another job has taken over"):
            OLD.save(tmp_path, 20)
        lease.release()

    assert Forked(save_beside_a_lease).outcome() == (None, None)
    assert sorted(os.listdir(tmp_path)) == ["latest", "save-00000001"]


@pytest.mark.parametrize("lost_step", [19, 21])
def test_a_lost_savers_draft_makes_room(lost_step, tmp_path):
    def main():
        if not mount_tmpfs(tmp_path, 550_000):
            return None
        retention._IDLE = 0.01
        OLD.save(tmp_path, 10)
        lost = Forked(functools.partial(OLD.save, tmp_path, lost_step, size=2))
        eventually(lambda: list(tmp_path.glob(".draft-*/rank-0.json")), "the draft")
        lost.kill()
        OLD.save(tmp_path, 20)
        assert restore.restore(tmp_path, {"step": None, "rows": None}, 0, 1) == "old/20"
        return sorted(os.listdir(tmp_path))

    names, error = Forked(main).outcome()
    assert not error, error
    if names is None:
        pytest.skip("no file system can be mounted here")
    assert names == ["latest", "save-00000001", "save-00000002"]
