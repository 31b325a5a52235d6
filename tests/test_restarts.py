"""Warm restarts."""

import contextlib
import gzip
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import eventually, free_port

COUNTING = "from counting import *\n"


def resumed(job):
    """For each attempt, the steps at which its ranks went on."""
    steps = {}
    for note in job.notes("resumed"):
        steps.setdefault(note["attempt"], []).append(note["step"])
    return steps


def assert_counted_right(job):
    assert set(job.statuses) == {0}
    assert [note["is_right"] for note in job.notes("done")] == [True] * job.ranks


@pytest.mark.parametrize(
    "launcher",
    [pytest.param("run", marks=pytest.mark.core), pytest.param("exec", marks=pytest.mark.slow)],
)
def test_a_job_goes_on_from_its_last_commit(run, launcher):
    job = run(
        """
        def fail(step):
            if (attempt, step, rank) == (0, 3, 0):
                die()
            if (attempt, step, rank) == (1, 5, 1):
                raise ValueError("a bad batch")
            if (attempt, step, rank) == (3, 7, 1):
                sys.exit()

        if (attempt, rank) == (2, 1):
            die()  # In the restart, before the group has formed.
        count(9, fail)
        """,
        "--restarts=4",
        prelude=COUNTING,
        launcher=launcher,
        ranks=2,
    )
    assert_counted_right(job)
    assert resumed(job) == {0: [0, 0], 1: [3, 3], 3: [5, 5], 4: [7, 7]}
    faults = [
        (incident["attempt"], incident["kind"], incident["culprits"]) for incident in job.incidents
    ]
    assert faults == [(0, "died", [0]), (1, "exception", [1]), (2, "died", [1]), (3, "left", [1])]
    assert len(job.said("from the last commit")) == 4
    assert not job.said("warning")


@pytest.mark.core
def test_a_new_worker_behaves_as_a_cold_one(run):
    job = run(
        """
        import os, sys
        print("top", flush=True)
        early = sorted({"torch", "numpy"} & set(sys.modules))
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "2"
        os.environ["RUN_NAME"] = str(os.getpid())
        first_cwd = os.getcwd()
        os.chdir("/")
        from kit import *
        import gzip, numpy, random

        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        init()
        store = dist.distributed_c10d._get_default_store()
        same = [early, first_cwd, torch.get_num_threads(), __name__, sys.argv, sys.path]
        same += [store.check([f"mine{rank}"]), list(signal.pthread_sigmask(signal.SIG_BLOCK, []))]
        drawn = [random.random(), numpy.random.rand(), torch.rand(1).item()]
        torch.manual_seed(0)
        is_warm = b"_RANKWATCH_FORK_SERVER" in Path("/proc/self/environ").read_bytes()
        note("seen", same=[*same, torch.rand(1).item()], drawn=drawn, is_warm=is_warm)
        store.set(f"mine{rank}", "stale")
        log = gzip.open(folder / f"log{rank}.gz", "at")
        log.write(f"{attempt}")
        print("unflushed")
        dist.barrier()
        if attempt < 2:
            assert rank == 0, f"attempt {attempt}"
            dist.barrier()
        log.close()
        """,
        "--restarts=2",
        prelude="",
        launcher="run",
        ranks=2,
    )
    seen = job.notes("seen")
    assert job.statuses == [0]
    assert [note["is_warm"] for note in seen] == [False] * 2 + [True] * 4
    assert all(note["same"] == seen[0]["same"] for note in seen)
    assert len({number for note in seen for number in note["drawn"]}) == 18
    assert job.stdout.count("top") == job.stdout.count("unflushed") == 6
    assert [gzip.decompress(file.read_bytes()) for file in job.folder.glob("*.gz")] == [b"012"] * 2
    assert len(job.said("runs again from the top")) == len(job.said("warning")) == 1


@pytest.mark.slow
def test_imports_that_no_longer_fit_make_a_restart_cold(run):
    job = run(
        """
        import os
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        os.environ["TORCH_LOGS"] = "dynamo" if attempt else "aot"
        import torch
        print(attempt, *torch._logging._internal.log_state.log_qname_to_level)
        assert attempt
        """,
        "--restarts=1",
        prelude="",
        ranks=1,
    )
    first, second = job.stdout.splitlines()
    assert ("dynamo" in first, "dynamo" in second, job.statuses) == (False, True, [0])
    assert len(job.said("TORCH_LOGS has another value")) == 1


@pytest.mark.core
@pytest.mark.parametrize("first", ["os", pytest.param("multiprocessing", marks=pytest.mark.slow)])
def test_a_warm_worker_pickles_the_keys_of_the_compilers_caches_as_plain_python_does(run, first):
    printing = f"import {first}, pickle, torch; print(pickle.dumps(torch.contiguous_format))"
    job = run(
        f"""
        {printing}
        import os
        assert b"_RANKWATCH_FORK_SERVER" in open("/proc/self/environ", "rb").read()
        """,
        "--restarts=1",
        prelude="",
        ranks=1,
    )
    plain = subprocess.check_output([sys.executable, "-c", printing], text=True)
    assert (job.stdout, job.statuses) == (2 * plain, [0])


@pytest.mark.slow
@pytest.mark.parametrize(("module", "is_warm"), [("datasets", True), ("tqdm", False)])
def test_the_fork_server_neither_runs_nor_hides_the_scripts_own_modules(
    run, tmp_path, module, is_warm
):
    (tmp_path / f"{module}.py").write_text("print('own'); tqdm = None")
    job = run(
        f"""
        import os, sys
        sys.path.insert(0, {str(tmp_path)!r})
        import {module}, torch
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        """,
        "--restarts=1",
        prelude="",
        ranks=1,
    )
    assert (job.statuses, job.stdout) == ([0], "own\nown\n")
    assert len(job.said("restarts are cold")) == (not is_warm)


@pytest.mark.slow
def test_a_module_at_the_end_of_the_path_hides_nothing(run, tmp_path):
    (tmp_path / "typing_extensions.py").write_text("raise ImportError")
    job = run(
        f"""
        import os, sys
        sys.path.append({str(tmp_path)!r})
        import torch
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        """,
        "--restarts=1",
        prelude="",
        ranks=1,
    )
    assert (job.statuses, job.said("restarts are cold")) == ([0], [])


def test_the_same_exception_three_times_ends_the_job(run):
    job = run(
        "count(9, lambda step: 1 / (rank != 1 or step != 4))",
        "--restarts=9",
        prelude=COUNTING,
        ranks=2,
    )
    assert job.statuses == [1, 1]
    assert resumed(job) == {0: [0, 0], 1: [4, 4], 2: [4, 4]}
    course = [(found["commit"], found["outcome"], found["replay"]) for found in job.incidents]
    assert course == [*[(4, "restarting", "recurred")] * 2, (4, "ended", "recurred")]
    assert job.said("the same exception came after the same number of collectives")


@pytest.mark.slow
def test_torchruns_restarts_come_after_the_warm_ones(run):
    job = run(
        "count(9, lambda step: attempt < 3 and (step, rank) == (attempt + 1, 1) and die())",
        "--restarts=1",
        "--state-dir=state",
        "--max-restarts=1",
        prelude=COUNTING,
        launcher="run",
        ranks=2,
    )
    assert_counted_right(job)
    assert resumed(job) == {0: [0, 0], 1: [1, 1], 2: [2, 2], 3: [3, 3]}
    assert len(job.incidents) == 3


@pytest.mark.slow
def test_a_dead_fork_server_is_replaced(start):
    job = start("count(200, pause=0.05)", "--restarts=1", prelude=COUNTING, ranks=2)
    job.wait_for("step")
    for pid in job.living():
        # A fork server's children come and go.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if b"_RANKWATCH_FORK_SERVER" in Path(f"/proc/{pid}/environ").read_bytes():
                os.kill(pid, signal.SIGKILL)
                eventually(lambda pid=pid: pid not in job.living(), "the fork server's end")
    os.kill(job.pid("worker", 1), signal.SIGKILL)
    assert_counted_right(job.finish())
    assert job.incident["kind"] == "died"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "option"),
    [
        ("die(signal.SIGSTOP)", "--unresponsive=3s"),
        ("time.sleep(600)", "--timeout=3s"),
        ("dist.all_reduce(ones(1).int())", "--policy=raise"),
        ("rankwatch.notify('NaN')", "--policy=teardown"),
        ("1 / 0", "--policy=kill"),
    ],
)
def test_each_kind_of_fault_leads_to_a_restart(run, fault, option):
    job = run(
        f"count(6, lambda step: (attempt, step, rank) == (0, 3, 1) and {fault})",
        *["--restarts=1", "--grace=2s", option],
        prelude=COUNTING,
    )
    assert_counted_right(job)
    assert job.incident["culprits"] == [1]
    assert resumed(job)[1] == [3] * 3


@pytest.mark.slow
def test_a_commit_on_one_rank_alone_is_found_and_never_counts(run):
    job = run(
        """
        init()
        state = rankwatch.State(step=0)
        note("resumed", step=state.step, attempt=attempt)
        with handler():
            while attempt == 0:
                dist.barrier()
                state.step += 1
                if rank == 0 or state.step < 3:
                    state.commit()
        """,
        "--restarts=1",
        prelude=COUNTING,
        ranks=2,
    )
    assert "commit" in job.incident["summary"]
    assert resumed(job)[1] == [2, 2]


@pytest.mark.slow
def test_commits_go_on_once_the_script_has_mended_a_fault(run):
    job = run(
        """
        init()
        state = rankwatch.State(step=0)
        if rank == 0:
            state.commit()
        note("committed")
        wait_for("committed", range(size))
        with handler():
            rankwatch.notify("try again") if rank else dist.barrier()
            state.commit()
        dist.destroy_process_group()
        init()
        rankwatch.Fault().allow_saving()
        for state.step in range(1, 4):
            dist.barrier()
            state.commit()
        """,
        "--state-dir=state",
        ranks=2,
    )
    assert (job.statuses, job.noted("fault")) == ([0, 0], [0, 1])
    assert job.incident["kind"] == "declared"
    assert len(list(job.folder.glob("state/save-*"))) == 1


def test_a_restart_waits_for_a_large_child_that_holds_the_workers_port(run):
    job = run(
        f"""
        import os, socket, time
        server = socket.create_server(("127.0.0.1", {free_port()}))
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            reader, writer = os.pipe()
            if os.fork() == 0:
                held = b"x" * (1 << 30)
                os.write(writer, b"!")
                time.sleep(600)
            os.read(reader, 1)
            time.sleep(2)
            os.kill(os.getpid(), 9)
        """,
        "--restarts=1",
        prelude="",
        ranks=1,
    )
    assert (job.statuses, job.incident["kind"]) == ([0], "died")


@pytest.mark.slow
def test_a_restart_does_not_wait_for_the_compile_pool_and_ends_it(run):
    job = run(
        """
        import atexit, signal
        if (attempt, rank) == (0, 0):
            atexit.register(note, "last exit handler")
            from torch._inductor.async_compile import AsyncCompile

            pool = AsyncCompile.process_pool().process.pid
            os.kill(pool, signal.SIGSTOP)
            note("pool", pid=pool)
        count(3, lambda step: (attempt, step, rank) == (0, 1, 1) and die())
        """,
        "--restarts=1",
        prelude=COUNTING,
        ranks=2,
        env={"TORCHINDUCTOR_COMPILE_THREADS": "2"},
    )
    assert (job.statuses, job.noted("last exit handler")) == ([0, 0], [0])
    assert not Path(f"/proc/{job.notes('pool')[0]['pid']}").exists()
