"""Too little memory is an error at the first commit. The limits here are imitated in files."""

import os

import pytest
import torch
from rankwatch._state.memory import allocation
from support.slots import Slots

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


def test_this_machines_own_limits_are_read():
    # No machine has room for it, and the check comes before any memory is taken.
    with pytest.raises(MemoryError, match="leaves"):
        Slots().commit({"huge": torch.ones(1).expand(1 << 46)})
