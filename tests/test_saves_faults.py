"""Whatever happens to a save, there is a whole one or a clear error, and nothing is lost."""

import ctypes
import errno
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
from rankwatch._state.disk import restore, saver, saves
from rankwatch._state.errors import StateError
from support.slots import Forked, Slots, forked, on_ranks
from support.training import Net, make, train


def commit(step, rank=0):
    return Slots().commit({"step": step, "rows": torch.full((50_000,), float(step + rank))})


def step_in(folder, size=1):
    steps = set()
    for rank in range(size):
        restore.restore(folder, values := {"step": None, "rows": None}, rank, size)
        assert set(values["rows"].tolist()) == {values["step"] + rank}
        steps.add(values["step"])
    (step,) = steps
    return step


def savers(folder, step, prepare=lambda rank: None, keep=1):
    def main(rank, slots):
        prepare(rank)
        saver.save(slots.contents, folder, rank, 2, "job", name, keep)

    name = os.urandom(4).hex()
    return [Forked(main, rank, commit(step, rank)) for rank in range(2)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save(folder, step, keep=3, job="job", origin="", after_failure=False):
    values = {"step": step, "rows": torch.full((50_000,), float(step))}
    slots = Slots(origin=origin).commit(values)
    saver.save(slots.contents, folder, 0, 1, job, str(step), keep, after_failure)


def numbers(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("save-*"))


def mount_like(kind):
    """From now on, this process is refused what that kind of bucket mount refuses."""

    def hook(event, arguments):
        if event == "os.rename":
            is_folder = os.path.isdir(arguments[0])
            is_large = is_folder and len(os.listdir(arguments[0])) > 2
            if {"no renames": True, "file renames": is_folder, "small renames": is_large}[kind]:
                raise OSError(errno.ENOSYS, "Function not implemented")
        overwrites = event == "open" and arguments[1] == "w" and os.path.exists(arguments[0])
        if overwrites or event in ("os.symlink", "os.link"):
            raise OSError(errno.EPERM, "Operation not permitted")

    if kind != "disk":
        sys.addaudithook(hook)


@pytest.mark.parametrize(
    ("victim", "mount"),
    [
        (0, "disk"),
        pytest.param(0, "no renames", marks=pytest.mark.slow),
        pytest.param(1, "disk", marks=pytest.mark.slow),
    ],
)
def test_a_kill_at_any_point_leaves_one_whole_save(victim, mount, tmp_path, capfd):
    def die_at_the_nth_change(rank):
        def hook(event, arguments):
            changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
            if (changes or (event == "open" and arguments[1] == "w")) and next(count) == nth:
                os.kill(os.getpid(), signal.SIGKILL)

        count = itertools.count()
        mount_like(mount)
        if rank == victim:
            sys.addaudithook(hook)

    assert [child.outcome() for child in savers(tmp_path / "first", 0)] == [(None, None)] * 2
    steps = []
    for nth in itertools.count():
        folder = shutil.copytree(tmp_path / "first", tmp_path / str(nth), symlinks=True)
        processes = savers(folder, 10, die_at_the_nth_change)
        assert processes[victim].outcome() == (None, None)
        if processes[victim].process.exitcode == 0:
            assert processes[1 - victim].outcome() == (None, None)
            break
        processes[1 - victim].kill()  # As its keeper would.
        steps.append(step_in(folder, 2))
        again = savers(folder, 20, lambda rank: mount_like(mount))
        assert [process.outcome() for process in again] == [(None, None)] * 2
        assert (step_in(folder, 2), len(os.listdir(folder))) == (20, 2)
    assert "damaged" not in capfd.readouterr().err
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
        saver._DEFERENCE, saver._DRAFT_TIMEOUT = 0, 1
        if rank == victim:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert [child.outcome() for child in savers(tmp_path, 0)] == [(None, None)] * 2
    before = contents(tmp_path)
    errors = [child.outcome()[1] for child in savers(tmp_path, 10, limit)]
    assert f"rank {victim} cannot write to {tmp_path}: File too large" in errors[victim]
    assert victim == 0 or "another rank gave up" in errors[0]
    assert contents(tmp_path) == before
    assert "previous" not in errors[victim]


def test_hosts_that_do_not_share_the_folder_are_told(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "_DRAFT_TIMEOUT", 0.05)
    monkeypatch.setattr(saver, "_STALL_TIMEOUT", 0.05)
    for rank, words in enumerate(["stalled without rank-1.json", "must be shared by all hosts"]):
        with pytest.raises(StateError, match=words):
            commit(1).save(tmp_path, place=(rank, 2))
    assert os.listdir(tmp_path) == []


def test_any_damage_is_found_and_left_alone(tmp_path):
    assert [child.outcome() for child in savers(tmp_path, 5)] == [(None, None)] * 2
    chance, files = random.Random(0), contents(tmp_path)
    assert len(files) == 6
    for path, good in files.items():
        places = [0, len(good) - 1, *chance.sample(range(len(good)), 8)]
        flipped = [
            good[:place] + bytes([good[place] ^ 0x41]) + good[place + 1 :] for place in places
        ]
        for bad in [*flipped, good[:-1], good + b"x", b"", None]:
            path.unlink() if bad is None else path.write_bytes(bad)
            before = contents(tmp_path)
            for size in (1, 2):
                with pytest.raises(StateError, match=r"save-00000001.* is damaged"):
                    for rank in range(size):
                        restore.restore(tmp_path, {"step": None, "rows": None}, rank, size)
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
            restore.restore(tmp_path, values | {"stage": None}, 0, 1)
    values = make() | {"stage": None}
    monkeypatch.delattr("support.training.Net")
    with pytest.raises(StateError, match="needs code that is not here"):
        restore.restore(tmp_path, values, 0, 1)


def test_only_a_job_that_resumed_from_a_save_replaces_it(tmp_path):
    commit(1).save(tmp_path, job="one")
    with pytest.raises(StateError, match="did not resume from it"):
        commit(2).save(tmp_path, job="two")
    origin = restore.restore(tmp_path, values := {"step": None, "rows": None}, 0, 1)
    assert values["step"] == 1
    Slots(origin=origin).commit(values).save(tmp_path, job="two")
    assert sorted(os.listdir(tmp_path)) == ["latest", "save-00000002"]


def test_what_is_not_a_save_of_ours_is_refused(tmp_path):
    commit(1).save(tmp_path)
    manifest = tmp_path / "save-00000001" / "rankwatch.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 4}))
    before = contents(tmp_path)
    for folder, words in [
        (tmp_path, "has format 4"),
        (manifest.parent, "is itself a checkpoint"),
        (manifest, "cannot (be read|write)"),
    ]:
        with pytest.raises(StateError, match=words):
            step_in(folder)
        with pytest.raises(StateError, match=words):
            commit(2).save(folder)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("mount", ["disk", "no renames", "file renames", "small renames"])
def test_the_newest_saves_stay(mount, tmp_path):
    for step in range(1, 5):
        processes = savers(tmp_path, step, lambda rank: mount_like(mount), keep=3)
        assert [process.outcome() for process in processes] == [(None, None)] * 2
    assert (numbers(tmp_path), len(os.listdir(tmp_path))) == ([2, 3, 4], 4)
    assert step_in(tmp_path, 2) == 4
    latest = tmp_path / "latest"
    assert (os.readlink(latest) if mount == "disk" else latest.read_text()[:-1]) == "save-00000004"


def test_a_failed_jobs_last_save_pushes_none_out(tmp_path):
    for step in range(1, 5):
        save(tmp_path, step, keep=2, after_failure=step == 4)
    assert (numbers(tmp_path), step_in(tmp_path)) == ([2, 3, 4], 4)
    save(tmp_path, 5, keep=2)
    assert numbers(tmp_path) == [4, 5]


@pytest.mark.parametrize("is_reported", [True, False])
def test_older_saves_make_room(is_reported, tmp_path, monkeypatch):
    def main():
        if not mount_tmpfs(tmp_path, 600_000):
            return None
        for step in range(1, 6):
            save(tmp_path, step, keep=4)
        return numbers(tmp_path), step_in(tmp_path)

    if not is_reported:  # As with a quota.
        usage = shutil.disk_usage(tmp_path)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    result, error = Forked(main).outcome()
    assert not error, error
    if result is None:
        pytest.skip("no file system can be mounted here")
    assert result == ([4, 5], 5)


@pytest.mark.parametrize("is_early", [False, True])
def test_nothing_of_anyone_elses_is_deleted(is_early, tmp_path):
    save(tmp_path, 1)
    first = tmp_path / "save-00000001"
    if is_early:
        manifest = saves.read_manifest(first)
        del manifest["folder"], manifest["beside"]
        (first / saves.MANIFEST).write_bytes(saves.sign(manifest))
    shutil.copytree(first, tmp_path / "save-20261229")
    (tmp_path / "latest").unlink()
    for name in ("latest", ".draft-paper/text", ".trash-1000/file", "save-00000003/mine"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    (first / "model.safetensors").write_text("mine")
    theirs = {path: data for path, data in contents(tmp_path).items() if path.parent != first}
    theirs[first / "model.safetensors"] = b"mine"
    for step in range(2, 6):
        origin = restore.restore(tmp_path, values := {"step": None, "rows": None}, 0, 1)
        assert values["step"] == step - 1
        save(tmp_path, step, keep=1, job=f"job {step}", origin=origin)
    left = contents(tmp_path)
    assert {path: data for path, data in left.items() if "00006" not in str(path)} == theirs


def test_all_ranks_go_back_when_one_finds_damage(tmp_path, capfd):
    def main(rank):
        origin = restore.restore(tmp_path, values := {"step": None, "rows": None}, rank, 2)
        return values["step"], origin

    for step in (10, 20, 30):
        assert [one.outcome() for one in savers(tmp_path, step, keep=3)] == [(None, None)] * 2
    (tmp_path / "save-00000003" / saves.MANIFEST).write_text("{")
    with (tmp_path / "save-00000002" / "__1_0.distcp").open("r+b") as file:
        file.seek(100_000)
        file.write(b"rot")
    damaged = contents(tmp_path / "save-00000002")
    ((step, origin),) = set(on_ranks(2, main))
    assert step == 10
    said = capfd.readouterr().err
    assert "save-00000002 is damaged: __1_0.distcp fails its checksum" in said
    assert said.count("GOES BACK to save-00000001") == 2

    save(tmp_path, 40, keep=2, job="next", origin=origin)
    assert (numbers(tmp_path), step_in(tmp_path)) == ([1, 2, 3, 4], 40)
    assert contents(tmp_path / "save-00000002") == damaged
