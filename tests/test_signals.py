"""Signals reach a worker exactly once, and a job that is told to stop just stops."""

import os
import signal
import time

import pytest
from support.jobs import eventually

BLOCKED = """
    init()
    note("ready")
    try:
        time.sleep(600) if rank == 1 else dist.all_reduce(ones())
    except BaseException as error:
        time.sleep(0.5)
        note("caught", type=type(error).__name__)
        raise
"""


def test_each_signal_arrives_once_however_it_is_sent(start):
    job = start(
        """
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGRTMIN):
            signal.signal(number, lambda number, _: note("signal", number=number))
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit())
        init()
        note("ready")
        time.sleep(600)
        """,
        ranks=1,
    ).wait_for("ready")
    keeper, sent = job.processes[0].pid, []

    def each_process(_, number):
        for pid in job.living():
            os.kill(pid, number)

    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGRTMIN):
        for send in (os.kill, os.killpg, each_process, os.kill):
            send(keeper, number)
            sent.append(number)
            eventually(lambda: len(job.notes("signal")) >= len(sent), "the signal")
            time.sleep(0.2)  # A second copy would come in this time.
    os.kill(keeper, signal.SIGUSR2)
    job.finish().assert_healthy()
    assert [note["number"] for note in job.notes("signal")] == sent


@pytest.mark.core
def test_ctrl_c_stops_the_job_and_is_no_incident(start):
    job = start(BLOCKED, launcher="run").wait_for("ready")
    os.killpg(job.processes[0].pid, signal.SIGINT)
    job.finish()
    assert [note["type"] for note in job.notes("caught")] == ["KeyboardInterrupt"] * 3
    assert (job.statuses, job.incidents) == ([1], [])


def test_sigterm_to_all_is_untouched(start):
    job = start(BLOCKED).wait_for("ready")
    for keeper in job.processes:
        keeper.terminate()
    assert job.finish().statuses == [-signal.SIGTERM] * 3
    assert (job.incidents, job.said()) == ([], [])


def test_sigterm_to_one_rank_is_a_death(start):
    job = start(BLOCKED).wait_for("ready")
    job.processes[1].terminate()
    job.finish()
    assert (job.incident["kind"], job.incident["culprits"]) == ("died", [1])
    assert [note["type"] for note in job.notes("caught")] == ["Fault"] * 2


def test_a_killed_launcher_leaves_no_process(start):
    body = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if rank and os.fork() == 0:
        time.sleep(600)
    """
    job = start(body + BLOCKED, "--grace=1s", launcher="run", ranks=2).wait_for("ready")
    job.processes[0].kill()
    assert job.finish().living() == []


@pytest.mark.slow
def test_limits_pause_while_the_whole_job_is_suspended(start):
    job = start(
        """
        init()
        note("ready")
        if rank == 1:
            time.sleep(0.5)
        dist.all_reduce(ones())
        """,
        "--timeout=2s",
        "--unresponsive=2s",
        "--unreachable=2s",
        ranks=2,
    ).wait_for("ready")
    for number, pause in [(signal.SIGSTOP, 4), (signal.SIGCONT, 0)]:
        for keeper in job.processes:
            os.killpg(keeper.pid, number)
        time.sleep(pause)
    job.finish().assert_healthy()


@pytest.mark.slow
def test_a_silent_keeper_is_unreachable_once_its_collectives_stop(start):
    job = start(
        """
        init()
        note("ready")
        with handler():
            while True:
                dist.all_reduce(ones())
                time.sleep(0.02)
        """,
        "--unreachable=2s",
    ).wait_for("ready")
    job.processes[0].send_signal(signal.SIGSTOP)
    time.sleep(3.5)
    assert job.notes("fault") == []
    os.killpg(job.processes[0].pid, signal.SIGSTOP)
    assert [process.wait(timeout=60) for process in job.processes[1:]] == [1, 1]
    job.assert_fault("unreachable", [0])


def test_a_handlers_exception_reaches_the_script_from_inside_rankwatch(run):
    job = run(
        """
        from rankwatch._torch import world

        def ring(*_):
            raise TimeoutError("the script's own")

        init()
        signal.signal(signal.SIGALRM, ring)
        world.World.new_group = lambda *_: signal.raise_signal(signal.SIGALRM)
        with handler():
            dist.new_group([0])
        """,
        ranks=1,
    )
    assert [note["type"] for note in job.notes("error")] == ["TimeoutError"]
    job.assert_healthy()


def test_a_request_for_stacks_does_not_kill_a_rank_that_is_shutting_down(run):
    body = """
        class AsksLate:
            def __del__(self, ask=signal.raise_signal, number=rankwatch._native.DUMP_SIGNAL,
                        write=os.write):
                ask(number)
                write(1, b"lived")

        init()
        sys.asks_late = AsksLate()
    """
    job = run(body, ranks=1)
    job.assert_healthy()
    assert job.stdout == "lived"
