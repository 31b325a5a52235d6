"""What each policy does to the workers, and how a job with a fault ends."""

import pytest

LINGER = """
    rankwatch.on_fault(lambda fault: (time.sleep(0.5), note("callback")))
    signal.signal(signal.SIGTERM, lambda *_: note("sigterm"))
    init()
    let_others_block()
    with handler():
        if rank == 1:
            rankwatch.notify("trouble")
            time.sleep({pause})
        dist.all_reduce(ones())
    time.sleep({linger})
    note("finished")
"""


@pytest.mark.parametrize("env", [{}, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}])
def test_raise_leaves_the_decision_to_the_script(run, env):
    job = run(LINGER.format(pause=0, linger=2), "--grace=200ms", ranks=2, env=env)
    job.assert_fault("declared", [1])
    assert (job.noted("finished"), job.noted("sigterm")) == ([0, 1], [])
    assert len(job.said("selects the policy raise")) == len(env)
    assert job.statuses == [1, 1], "a job that ends with a fault open has failed"


def test_teardown_gives_the_grace_then_sigterm_then_sigkill(run):
    env = {"NCCL_ASYNC_ERROR_HANDLING": "1"}
    job = run(LINGER.format(pause=0, linger=600), "--grace=1.5s", ranks=2, env=env, launcher="run")
    job.assert_fault("declared", [1])
    assert job.incident["policy"] == "teardown"
    assert (job.noted("sigterm"), job.noted("finished")) == ([0, 1], [])
    assert len(job.said("selects the policy teardown")) == 1


def test_kill_raises_nothing_and_waits_for_the_callbacks(run):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}
    job = run(LINGER.format(pause=600, linger=600), ranks=2, env=env)
    assert (job.incident["kind"], job.incident["policy"]) == ("declared", "kill")
    assert (job.noted("callback"), job.noted("handled")) == ([0, 1], [])
    assert job.own_line(0) == job.line("dist.all_reduce")
    assert job.statuses == [1, 1]


def test_observe_only_reports(run):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}
    job = run(LINGER.format(pause=1, linger=0), "--policy", "observe", ranks=2, env=env)
    assert (job.incident["kind"], job.incident["policy"]) == ("declared", "observe")
    assert job.noted("passed") == job.noted("callback") == [0, 1]
    assert job.statuses == [0, 0]
    assert job.said("selects the policy") == []


def test_observe_leaves_errors_and_statuses_to_torch(start):
    job = start(
        """
        init()
        let_others_block()
        if rank == 1:
            die()
        with handler():
            dist.all_reduce(ones())
        wait_for("released", [0])
        """,
        "--policy=observe",
        ranks=2,
    )
    assert job.processes[1].wait(timeout=120) == -9
    job.wait_for("handled", [0])
    with open(job.folder / "notes", "a") as notes:
        notes.write('{"event": "released", "rank": 0}\n')
    assert job.finish().statuses == [0, -9]
    assert [note["type"] for note in job.notes("error")] == ["RuntimeError"]
    assert (job.incident["kind"], job.incident["culprits"]) == ("died", [1])
    assert "SIGKILL" in job.cohort(1)["doing"]


def test_rank_0s_policy_holds(run):
    choose = [
        "sh",
        "-c",
        'RANKWATCH_POLICY=$([ $RANK = 0 ] && echo raise || echo kill) exec "$@"',
        "-",
    ]
    job = run(LINGER.format(pause=0, linger=0), ranks=2, prefix=choose)
    job.assert_fault("declared", [1], heard_by=[0, 1])


def test_the_1_that_torchrun_fills_in_is_no_choice(run):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCHELASTIC_RUN_ID": "none"}
    prelude = "import os\nos.environ['TORCH_NCCL_ASYNC_ERROR_HANDLING'] = '3'\nfrom kit import *\n"
    job = run(LINGER.format(pause=0, linger=0), ranks=2, env=env, prelude=prelude)
    job.assert_fault("declared", [1])
    assert (job.incident["policy"], job.said("selects")) == ("raise", [])


def test_once_a_worker_is_gone_the_others_have_the_grace(run):
    job = run(
        """
        init()
        if rank == 1:
            die()
        with handler():
            dist.barrier()
        with rankwatch.phase("clean up", timeout="1h"):
            time.sleep(600)
        """,
        "--grace=1s",
        ranks=2,
    )
    job.assert_fault("died", [1])
    assert job.statuses == [1, -9]


@pytest.mark.slow
def test_a_stopped_rank_still_times_out_where_monitoring_is_off(start):
    body = "init()\nnote('ready')\nrank and os.kill(os.getpid(), signal.SIGSTOP)\ndist.barrier()"
    job = start(
        body, "--timeout=2s", "--grace=1s", ranks=2, env={"TORCH_NCCL_ENABLE_MONITORING": "0"}
    )
    assert (job.finish().incident["kind"], job.incident["culprits"]) == ("timeout", [1])


def test_kill_does_not_wait_for_a_held_gil(run):
    body = "import ctypes\ninit()\nrank and ctypes.PyDLL(None).sleep(600)\ndist.barrier()"
    job = run(body, "--policy=kill", "--timeout=1s", "--grace=never", ranks=2)
    assert (job.incident["kind"], job.statuses) == ("timeout", [1, 1])


@pytest.mark.slow
def test_torchrun_restarts_a_failed_job_and_each_attempt_has_its_incident(run):
    job = run(
        """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        init()
        if attempt < 2 and rank == attempt:
            die()
        with handler():
            dist.barrier()
        """,
        "--max-restarts=2",
        launcher="run",
        ranks=2,
    )
    assert [(incident["attempt"], incident["culprits"]) for incident in job.incidents] == [
        (0, [0]),
        (1, [1]),
    ]
    assert (job.noted("fault"), job.noted("passed"), job.statuses) == ([0, 1], [0, 1], [0])
