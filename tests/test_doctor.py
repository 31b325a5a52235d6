"""`rankwatch doctor` tells a job that would be watched from one that would not."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from rankwatch._cli.doctor import oom
from support.jobs import RANKWATCH
from support.seccomp import PROCESS_VM_READV, denying

# Runs a command for which process_vm_readv fails. After EPERM, py-spy would try /proc instead.
WITHOUT_PTRACE = denying(PROCESS_VM_READV, "EACCES")


@pytest.fixture
def doctor(tmp_path):
    """Gives the status, and the text by grade and topic. The doctor must leave no file."""
    (here := tmp_path / "here").mkdir()

    def doctor(*prefix, options=(), **env):
        env = os.environ | {"TMPDIR": str(here), "GLOO_SOCKET_IFNAME": "lo"} | env
        how = {"cwd": here, "capture_output": True, "text": True, "timeout": 400}
        result = subprocess.run([*prefix, *RANKWATCH, "doctor", *options], env=env, **how)
        print(result.stdout)
        assert (result.stderr, [*here.iterdir()]) == ("", [])
        *lines, _, verdict = result.stdout.replace("\n" + " " * 18, " ").splitlines()
        found = {}
        for grade, topic, text in (line.split(None, 2) for line in lines):
            found[grade, topic] = f"{found.get((grade, topic), '')}{text}\n"
        failed = {topic for grade, topic in found if grade == "failed"}
        assert verdict.startswith(
            f"A job here would {'not ' * bool(failed - {'health'})}be watched."
        )
        assert verdict.endswith("This host is unhealthy.") == ("health" in failed)
        return result.returncode, found

    return doctor


def test_a_sound_installation_passes_and_its_conflicts_are_named(doctor, tmp_path):
    status, found = doctor(
        RANK="5",
        WORLD_SIZE="8",
        SLURM_OOM_KILL_STEP="1",
        RANKWATCH_TIMOUT="5m",
        RANKWATCH_TOKEN="hush",
        RANKWATCH_REPORT_DIR="/dev/null/reports",
        RANKWATCH_ON_INCIDENT=f"touch {tmp_path}/paged",
        RANKWATCH_HOST_CHECK="true",
        TORCH_NCCL_ASYNC_ERROR_HANDLING="3",
        TORCH_NCCL_ENABLE_MONITORING="0",
        TORCH_FR_DUMP_TEMP_FILE=f"{tmp_path}/dump",
    )
    assert status == 0
    assert {topic for grade, topic in found if grade == "ok"} >= {"Gloo", "faults", "stacks"}
    assert torch.__version__ in found["ok", "torch"]
    assert "GiB for all ranks" in found["ok", "snapshots"]
    for words in ["nearest is RANKWATCH_TIMEOUT", "/dev/null/reports", "policy kill", "frozen"]:
        assert words in found["warning", "settings"]
    assert "--host-check command passed" in found["ok", "health"]
    assert "OOMKillStep" in found["warning", "memory"]
    assert "hush" not in str(found)
    assert [path.name for path in tmp_path.iterdir()] == ["here"]


def test_a_cgroup_that_is_killed_as_a_whole_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_OOM_KILL_STEP", "0")
    (own := tmp_path / "pod/own").mkdir(parents=True)
    (own / "memory.oom.group").write_text("0\n")
    assert [*oom.examine([own, own.parent])] == []
    (own.parent / "memory.oom.group").write_text("1\n")
    (finding,) = oom.examine([own, own.parent])
    assert finding.text.endswith(f"keepers too: memory.oom.group is 1 in {own.parent}")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("GRACE", "soon", "RANKWATCH_GRACE=soon"), ("STATE_DIR", "/dev/null/x", "the state folder")],
)
def test_a_setting_with_which_no_job_starts_fails(doctor, name, value, words):
    status, found = doctor(**{f"RANKWATCH_{name}": value})
    assert (status, words in found["failed", "settings"]) == (1, True)


@pytest.mark.parametrize(
    ("source", "words"),
    [("import not_there", "not_there"), ("import os; os.abort()", "SIGABRT")],
)
def test_a_torch_that_cannot_be_imported_fails(doctor, tmp_path, source, words):
    (tmp_path / "torch.py").write_text(source)
    status, found = doctor(PYTHONPATH=f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    assert (status, words in found["failed", "torch"]) == (1, True)


@pytest.mark.slow
def test_a_host_that_fails_the_sites_check_is_unhealthy(doctor):
    status, found = doctor(options=["--host-check", "sh -c 'echo no link; exit 2'"])
    assert (status, [topic for grade, topic in found if grade == "failed"]) == (1, ["health"])
    assert "exited with status 2: no link" in found["failed", "health"]
    assert socket.gethostname() in found["failed", "health"]


@pytest.mark.slow
def test_ports_that_are_taken_fail(doctor):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, found = doctor(RANKWATCH_PORTS=str(taken.getsockname()[1]))
    assert (status, ("failed", "trial") in found) == (1, True)
    assert "cannot link to the other ranks" in found["warning", "trial"]


@pytest.mark.slow
def test_forbidden_stacks_are_a_warning(doctor):
    status, found = doctor(sys.executable, "-c", WITHOUT_PTRACE)
    assert (status, "ptrace" in found["warning", "stacks"]) == (0, True)


@pytest.mark.gpu
def test_nccl_is_tried_on_the_gpu(doctor):
    status, found = doctor()
    assert (status, "followed a collective" in found["ok", "NCCL"]) == (0, True)
    assert "gave the known answer" in found["ok", "health"]
