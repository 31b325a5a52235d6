"""Too little memory is an error at the first commit. The limits here are imitated in files."""

import itertools
import os

import pytest
import torch
from rankwatch import _native
from rankwatch._state.memory import allocation
from support.slots import LIBC, Slots

MIB = 1 << 20
VERSIONS = {
    1: (
        "4:memory:/pod/job",
        "cgroup x rw,memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
    ),
    2: ("0::/pod/job", "cgroup2 x rw", "memory.max", "memory.current"),
}


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Puts the limit on the parent of the process's group, as a pod does."""

    def limit(version, room, cache=0, host=1 << 40):
        membership, mount, limit_file, use_file = VERSIONS[version]
        pod = tmp_path / "cgroup" / "pod"
        files = {
            tmp_path / "meminfo": f"MemTotal: 1 kB\nMemAvailable: {host // 1024} kB\n",
            tmp_path / "self/cgroup": f"{membership}\n",
            tmp_path / "self/mountinfo": f"1 1 0:1 / {pod.parent} rw - {mount}\n",
            pod / "job" / limit_file: "max" if version == 2 else 1 << 62,
            pod / "job" / use_file: 0,
            pod / limit_file: 4096 * MIB,
            pod / use_file: 4096 * MIB - room,
            pod / "memory.stat": f"{'total_' * (version == 1)}inactive_file {cache}\n",
        }
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(text))
        monkeypatch.setattr(allocation, "_PROC", tmp_path)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")

    return limit


@pytest.mark.parametrize("version", VERSIONS)
def test_the_containers_limit_counts(limit, version):
    values, slots = {"big": torch.ones(10 * MIB)}, Slots()
    limit(version, room=130 * MIB)
    with pytest.raises(MemoryError, match=r"needs 84 MiB .* container's limit of 4\.0 GiB"):
        slots.commit(values)
    assert [os.fstat(descriptor).st_size for descriptor in slots.descriptors] == [0, 0]
    limit(version, room=130 * MIB, cache=100 * MIB)
    assert slots.commit(values).restore({"big": None})["big"].sum() == 10 * MIB


def test_the_hosts_memory_counts_and_the_last_commit_stays(limit):
    slots = Slots().commit({"big": 1})
    limit(2, room=4096 * MIB, host=130 * MIB)
    with pytest.raises(MemoryError, match="the host's free memory"):
        slots.commit({"big": torch.ones(10 * MIB)})
    slots.count = 1
    assert slots.restore({"big": None}) == {"big": 1}


@pytest.mark.parametrize(("good", "written"), list(itertools.permutations(range(4), 2)))
def test_copies_give_way_to_a_state_that_grows(limit, monkeypatch, good, written):
    """The limit allows two snapshots of the new size, whichever slots the keeper is using."""
    descriptors = [LIBC.memfd_create(b"slot", 1) for _ in range(4)]

    def sizes():
        return [os.fstat(descriptor).st_size // MIB for descriptor in descriptors]

    def grow_slots(*arguments, real=_native.grow_slots):
        limit(2, room=(80 + 2 * 24 - sum(sizes())) * MIB)
        real(*arguments)

    monkeypatch.setattr(_native, "grow_slots", grow_slots)
    monkeypatch.setattr(_native, "are_copies_wanted", lambda: True)
    monkeypatch.setattr(_native, "give_up_copies", lambda: [good])
    limit(2, room=0)
    allocator = allocation.Allocator(descriptors)
    allocator.reserve(8 * MIB, good, print)
    assert sizes() == [8] * 4
    for _ in range(4):
        os.pwrite(descriptors[good], b"kept", 0)
        allocator.reserve(24 * MIB, written, print)
        assert sizes()[written] == 24 and os.pread(descriptors[good], 4, 0) == b"kept"
        good, written = written, int(written == 0)
    assert sizes() == [24, 24, 0, 0]
    for descriptor in descriptors:
        os.close(descriptor)


def test_this_machines_own_limits_are_read():
    # No machine has room for it, and the check comes before any memory is taken.
    with pytest.raises(MemoryError, match="leaves"):
        Slots().commit({"huge": torch.ones(1).expand(1 << 46)})
