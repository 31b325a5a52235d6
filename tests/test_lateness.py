"""Slow is told from stuck, and the rank at the end of the chain is named with its line."""

import subprocess
import sys

import pytest
from support.seccomp import PROCESS_VM_READV, PTRACE

STUCK = """
    import ctypes

    class Hung(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            time.sleep(600)  # in the loader

    init()
    pairs = [dist.new_group([0, 2]), None, dist.new_group([1, 2])]
    if rank == 1:
        {hang}  # culprit
    with handler():
        dist.all_reduce(ones(), group=pairs[rank])
"""

HOLD_THE_GIL = "ctypes.PyDLL(None).sleep(600)"
#: Unlike a sleep, this outlasts the signal that asks for the stacks where py-spy cannot read them.
LOCK_TWICE = "list(map(ctypes.PyDLL(None).pthread_mutex_lock, [(ctypes.c_long * 8)()] * 2))"


@pytest.mark.parametrize(
    "hang",
    [
        "lock = threading.Lock(); lock.acquire(); lock.acquire()",
        HOLD_THE_GIL,
        pytest.param(LOCK_TWICE, marks=pytest.mark.core, id="lock twice"),
        "next(iter(torch.utils.data.DataLoader(Hung(), num_workers=1)))",
    ],
)
def test_a_stuck_rank_is_named_and_not_those_who_wait(run, hang):
    job = run(STUCK.format(hang=hang), "--timeout=3s", "--grace=1s", "--unresponsive=1500ms")
    job.assert_fault("timeout", [1])
    assert job.place("# culprit") in job.incident["summary"]
    assert job.own_line(1) == job.line("# culprit")
    if "DataLoader" in hang:
        assert job.cohort(1)["loaders"][0][-1]["line"] == job.line("# in the loader")


def test_a_rank_that_is_stuck_on_autograds_thread_is_named_with_that_line(run):
    """Deep nesting gives the CPU's backward pass a thread, which here gets the name of a GPU's."""
    script = """
        def nest(depth):
            def hook(_):
                if not depth:
                    Path("/proc/thread-self/comm").write_text("pt_autograd_0")
                    time.sleep(600)  # culprit
                with torch.enable_grad():
                    nest(depth - 1)

            leaf = torch.ones((), requires_grad=True)
            leaf.register_hook(hook)
            leaf.sin().backward()

        init()
        if rank == 1:
            nest(65)
        with handler():
            dist.all_reduce(ones())
    """
    job = run(script, "--timeout=3s", "--grace=1s", ranks=2)
    job.assert_fault("timeout", [1])
    assert job.own_line(1) == job.line("# culprit")


FORBID_PTRACE = f"""
import ctypes, os, struct, sys

# A seccomp filter, as in a container: ptrace and process_vm_readv give EPERM.
ALLOW, EPERM = 0x7FFF0000, 0x50001
steps = [(0x20, 0, 0, 0), (0x15, 2, 0, {PTRACE}), (0x15, 1, 0, {PROCESS_VM_READV})]
steps += [(6, 0, 0, ALLOW), (6, 0, 0, EPERM)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(program))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.slow
def test_stacks_are_found_where_ptrace_is_forbidden(run):
    hang = "[ctypes.PyDLL(None).sleep(600) for _ in range(9)]"
    prefix = [sys.executable, "-c", FORBID_PTRACE]
    job = run(STUCK.format(hang=hang), "--timeout=2s", "--grace=1s", prefix=prefix)
    job.assert_fault("timeout", [1])
    assert job.own_line(1) == job.line("# culprit")


def test_a_slow_rank_gives_one_warning_for_each_call_site(run):
    job = run(
        """
        init()
        for _ in range(2):
            if rank == 0:
                try:
                    raise OSError
                except OSError:
                    with rankwatch.phase("save"):
                        time.sleep(2)  # slow
            dist.barrier()  # waiting
        """,
        "--warn-after=1s",
    )
    (warning,) = job.said()
    for words in (
        "ranks 1, 2 have waited",
        job.place("# waiting"),
        f"rank 0 is at {job.place('# slow')}",
    ):
        assert words in warning
    assert 'in phase "save", inside an except block for OSError' in warning
    assert (job.statuses, job.incidents) == ([0, 0, 0], [])


@pytest.mark.core
@pytest.mark.slow
def test_a_phase_lets_a_chain_of_ranks_wait_past_the_groups_timeout(run):
    job = run(
        """
        init()
        wait_for("pid", range(size))
        pairs = [dist.new_group(pair, timedelta(seconds=2)) for pair in ([0, 1], [1, 2])]
        if rank == 0:
            with rankwatch.phase("compile", timeout="1m"), rankwatch.phase("only a label"):
                time.sleep(4)
        for pair in pairs:
            if pair != dist.GroupMember.NON_GROUP_MEMBER:
                dist.all_reduce(ones(), group=pair)
                time.sleep(0.3)
        """
    )
    job.assert_healthy()


@pytest.mark.slow
def test_the_innermost_phase_wins(run):
    job = run(
        """
        init()
        with handler():
            with rankwatch.phase("outer", timeout="1h"), rankwatch.phase("inner", timeout=3):
                note("entered")
                time.sleep(600 if rank == 1 else 0)
            dist.barrier()
        """,
        "--timeout=1s",
        "--grace=1s",
        ranks=2,
    )
    job.assert_fault("timeout", [1])
    assert 'in phase "inner", past its timeout' in job.incident["summary"]
    assert job.notes("fault")[0]["at"] >= job.notes("entered")[0]["at"] + 2.9


@pytest.mark.core
@pytest.mark.parametrize(("options", "fails"), [([], True), (["--timeout=1m"], False)])
def test_the_timeout_is_the_groups_own_at_each_call(run, options, fails):
    job = run(
        """
        init()
        for seconds in (1, 60, 1):
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))
        with handler():
            time.sleep(3 if rank == 1 else 0)
            dist.all_reduce(ones())
        """,
        *options,
        ranks=2,
    )
    job.assert_fault("timeout", [1], heard_by=[0, 1]) if fails else job.assert_healthy()
    assert all(" Timed out waiting " in note["text"] for note in job.notes("fault"))


def test_per_call_timeouts_stay_torchs(run):
    job = run(
        """
        init()
        group = dist.new_group()
        if rank == 0:
            with handler():
                dist.monitored_barrier(group, timeout=timedelta(seconds=1))
            with handler():
                (work := dist.all_reduce(ones(), async_op=True)).wait(timedelta(seconds=0.5))
            note("gave up")
            work.wait()
        else:
            wait_for("gave up", [0])
            dist.all_reduce(ones())
        """,
        ranks=2,
    )
    job.assert_healthy()
    assert [note["type"] for note in job.notes("error")] == ["RuntimeError"] * 2
    assert "monitoredBarrier" in job.notes("error")[0]["text"]


@pytest.mark.slow
def test_limits_pause_at_a_debuggers_prompt(start):
    body = "init()\nif rank == 1:\n    note('ready')\n    breakpoint()\ndist.barrier()"
    job = start(body, "--timeout=1s", ranks=2, stdin=subprocess.PIPE).wait_for("ready", [1])
    with pytest.raises(subprocess.TimeoutExpired):
        job.processes[0].wait(timeout=3)
    job.processes[1].communicate(b"continue\n")
    job.processes[0].stdin.close()
    job.finish().assert_healthy()
    assert "(Pdb)" in job.stdout


@pytest.mark.parametrize("launcher", ["run", "exec"])
@pytest.mark.slow
def test_a_rank_that_never_reaches_init_is_named(start, launcher):
    job = start(
        """
        note("imported")
        if rank == 1:
            time.sleep(600)  # before
        wait_for("imported", range(size))
        with handler():
            init(timeout=timedelta(seconds=4))
        """,
        "--warn-after=2s",
        launcher=launcher,
    )
    if launcher == "exec":
        # A rank that has never joined is left to its launcher.
        job.processes[0].wait(timeout=120)
        job.processes[1].terminate()
    job.finish()
    job.assert_fault("timeout", [1])
    assert len(job.said("have waited") + job.said("has waited")) == 1
    (idle,) = job.said("rank 1 has done no work")
    assert job.place("# before") in idle
    if launcher == "run":  # Only a launcher tells the keepers of a host that they are one job.
        assert job.own_line(1) == job.line("# before")
    assert len(job.said("rank 1 has not reached init_process_group")) == 2


@pytest.mark.slow
def test_a_rank_that_skips_new_group(run):
    job = run(
        """
        init()
        with handler():
            if rank != 2:
                dist.new_group([0, 1, 2], timedelta(seconds=3))
            dist.barrier()  # too early
        """,
        "--warn-after=1s",
    )
    job.assert_fault("timeout", [2], heard_by=[0, 1, 2])
    assert "new_group" in job.incident["summary"]
    assert job.said("warning: ")


@pytest.mark.slow
def test_a_rank_inside_a_library_that_communicates_is_not_blamed(run, tmp_path):
    # Stands in for mpi4py, whose methods are compiled and leave no frame either.
    (tmp_path / "mpi4py.py").write_text(
        "import time\nclass Comm:\n    Barrier = staticmethod(time.sleep)"
    )
    job = run(
        f"""
        sys.path.append({str(tmp_path)!r})
        import mpi4py

        comm = mpi4py.Comm()
        init()
        if rank == 1:
            comm.Barrier(600)
        with handler():
            dist.barrier()
        """,
        "--timeout=1s",
        "--grace=1s",
        ranks=2,
    )
    job.assert_fault("timeout", [], heard_by=[0])
    assert "inside MPI; so the culprit is unknown" in job.incident["summary"]
