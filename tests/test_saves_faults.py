"""Whatever happens to a save, there is a whole one or a clear error, and nothing is lost."""

import ctypes
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from rankwatch._state import disk, saver
from rankwatch._state.errors import StateError
from support.slots import Forked, Slots, forked
from support.training import Net, make, train


def commit(step, rank=0):
    return Slots().commit({"step": step, "rows": torch.full((50_000,), float(step + rank))})


def step_in(folder, size=1):
    steps = set()
    for rank in range(size):
        disk.restore(folder, values := {"step": None, "rows": None}, rank, size)
        assert set(values["rows"].tolist()) == {values["step"] + rank}
        steps.add(values["step"])
    (step,) = steps
    return step


def savers(folder, step, prepare=lambda rank: None):
    def main(rank, slots):
        prepare(rank)
        slots.save(folder, name=name, place=(rank, 2))

    name = os.urandom(4).hex()
    return [Forked(main, rank, commit(step, rank)) for rank in range(2)]


def contents(folder):
    return {it: it.read_bytes() for it in folder.rglob("*") if it.is_file()}


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_any_point_leaves_one_whole_save(victim, tmp_path):
    def die_at_the_nth_change(rank):
        def hook(event, arguments):
            changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
            if (changes or (event == "open" and arguments[1] == "w")) and next(count) == nth:
                os.kill(os.getpid(), signal.SIGKILL)

        count = itertools.count()
        if rank == victim:
            sys.addaudithook(hook)

    assert [it.outcome() for it in savers(tmp_path / "first", 0)] == [(None, None)] * 2
    steps = []
    for nth in itertools.count():
        folder = shutil.copytree(tmp_path / "first", tmp_path / str(nth))
        processes = savers(folder, 10, die_at_the_nth_change)
        assert processes[victim].outcome() == (None, None)
        if processes[victim].process.exitcode == 0:
            assert processes[1 - victim].outcome() == (None, None)
            break
        processes[1 - victim].kill()  # As its keeper would.
        steps.append(step_in(folder, 2))
        assert [it.outcome() for it in savers(folder, 20)] == [(None, None)] * 2
        assert (step_in(folder, 2), len(os.listdir(folder))) == (20, 1)
    assert steps == sorted(steps)
    assert set(steps) == ({0, 10} if victim == 0 else {0})


def mount_tmpfs(folder, size):
    """Seen by this process alone. False where the kernel does not allow it."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    new_user_and_mounts = 0x10020000
    try:
        if libc.unshare(new_user_and_mounts):
            return False
        maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
    except PermissionError:
        return False
    return not libc.mount(b"none", bytes(folder), b"tmpfs", 0, f"size={size}".encode())


def test_a_full_disk_leaves_the_previous_save(tmp_path):
    def main():
        if not mount_tmpfs(tmp_path, 1 << 20):
            return None
        commit(1).save(folder := tmp_path / "state")
        before, free = contents(folder), shutil.disk_usage(tmp_path).free
        for failures, room in enumerate(range(0, free, 4096)):
            (tmp_path / "ballast").write_bytes(bytes(free - room))
            try:
                commit(2).save(folder, name=str(room))
            except StateError as error:
                assert "No space left on device" in str(error)
                assert contents(folder) == before
            else:
                assert step_in(folder) == 2
                return failures
        raise AssertionError("the save never fitted")

    failures, error = Forked(main).outcome()
    assert not error, error
    if failures is None:
        pytest.skip("no file system can be mounted here")
    assert failures > 40


@pytest.mark.parametrize("victim", [0, 1])
def test_one_rank_that_cannot_write_ends_the_save(victim, tmp_path):
    def limit(rank):
        saver._DEFERENCE, saver._DRAFT_PATIENCE = 0, 1
        if rank == victim:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert [it.outcome() for it in savers(tmp_path, 0)] == [(None, None)] * 2
    before = contents(tmp_path)
    errors = [it.outcome()[1] for it in savers(tmp_path, 10, limit)]
    assert f"rank {victim} cannot write to {tmp_path}: File too large" in errors[victim]
    assert victim == 0 or "another rank gave up" in errors[0]
    assert contents(tmp_path) == before


def test_hosts_that_do_not_share_the_folder_are_told(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "_DRAFT_PATIENCE", 0.05)
    monkeypatch.setattr(saver, "_STALL_PATIENCE", 0.05)
    for rank, words in enumerate(["stalled without rank-1.json", "must be shared by all hosts"]):
        with pytest.raises(StateError, match=words):
            commit(1).save(tmp_path, place=(rank, 2))
    assert os.listdir(tmp_path) == []


def test_any_damage_is_found_and_left_alone(tmp_path):
    assert [it.outcome() for it in savers(tmp_path, 5)] == [(None, None)] * 2
    chance, files = random.Random(0), contents(tmp_path)
    assert len(files) == 6
    for path, good in files.items():
        places = [0, len(good) - 1, *chance.sample(range(len(good)), 8)]
        flipped = [good[:it] + bytes([good[it] ^ 0x41]) + good[it + 1 :] for it in places]
        for bad in [*flipped, good[:-1], good + b"x", b"", None]:
            path.unlink() if bad is None else path.write_bytes(bad)
            before = contents(tmp_path)
            for size in (1, 2):
                with pytest.raises(StateError, match=r"save-00000001.* is damaged"):
                    for rank in range(size):
                        disk.restore(tmp_path, {"step": None, "rows": None}, rank, size)
            assert contents(tmp_path) == before
        path.write_bytes(good)
    assert step_in(tmp_path, 2) == 5


@forked
def test_a_save_that_does_not_fit_is_refused(tmp_path, monkeypatch):
    Slots().commit(train(make(), 1) | {"stage": Net}).save(tmp_path)
    other = torch.optim.AdamW(Net(5).parameters())
    for values, words in [
        (make(width=5), "model cannot load its state .*size mismatch"),
        (make() | {"optimizer": other}, r"optimizer has state of shape \[1, 37\]"),
        (make() | {"epoch": 0}, "it has the keywords"),
        ({}, "it has the keywords"),
    ]:
        with pytest.raises(StateError, match=f"save-00000001 does not fit this job: {words}"):
            disk.restore(tmp_path, values | {"stage": None}, 0, 1)
    values = make() | {"stage": None}
    monkeypatch.delattr("support.training.Net")
    with pytest.raises(StateError, match="needs code that is not here"):
        disk.restore(tmp_path, values, 0, 1)


def test_only_a_job_that_resumed_from_a_save_replaces_it(tmp_path):
    commit(1).save(tmp_path, job="one")
    with pytest.raises(StateError, match="did not resume from it"):
        commit(2).save(tmp_path, job="two")
    origin = disk.restore(tmp_path, values := {"step": None, "rows": None}, 0, 1)
    assert values["step"] == 1
    Slots(origin=origin).commit(values).save(tmp_path, job="two")
    assert os.listdir(tmp_path) == ["save-00000002"]


def test_what_is_not_a_save_of_ours_is_refused(tmp_path):
    commit(1).save(tmp_path)
    manifest = tmp_path / "save-00000001" / "rankwatch.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    before = contents(tmp_path)
    for folder, words in [
        (tmp_path, "has format 2"),
        (manifest.parent, "is itself a checkpoint"),
        (manifest, "cannot (be read|write)"),
    ]:
        with pytest.raises(StateError, match=words):
            step_in(folder)
        with pytest.raises(StateError, match=words):
            commit(2).save(folder)
    assert contents(tmp_path) == before
