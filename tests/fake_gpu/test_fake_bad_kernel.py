"""The replay of a `cuda_error` names the kernel and the line that launched it."""

import pytest

JOB = """
    init()
    state = rankwatch.State(step=0)
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    while state.step < 4:
        note("step", attempt=attempt, step=state.step, waits=gpu.fake_has_subscriber())
        gpu.fake_compute()
        if (rank, state.step) == (1, 2) and attempt < {times}:
            gpu.{kernel}()  # bad
        dist.all_reduce(ones())
        sync()
        state.step += 1
        state.commit()
"""


@pytest.mark.core
@pytest.mark.parametrize(
    ("kernel", "name"),
    [("fake_fail_assertion", "lookup"), ("fake_touch_wild_address", "scribble")],
)
def test_each_incident_gets_the_kernel_and_its_line(run, kernel, name):
    job = run(JOB.format(times=9, kernel=kernel), "--restarts=5")
    assert len(job.incidents) == 3
    for incident in job.incidents:
        assert f"in the kernel {name}, launched at {job.place('# bad')}" in incident["summary"]
        found = (incident["culprits"], incident["origin"], incident["replay"])
        assert found == ([1], "compute", "recurred")


def test_only_the_culprit_waits_and_only_in_that_step(run):
    job = run(JOB.format(times=1, kernel="fake_fail_assertion"), "--restarts=1")
    assert job.statuses == [0, 0]
    steps = [(note["attempt"], note["rank"], note["step"]) for note in job.notes("step")]
    waits = [step for step, note in zip(steps, job.notes("step"), strict=True) if note["waits"]]
    assert (1, 1, 3) in steps
    # The fault may have spoiled the commit before it.
    assert waits in ([(1, 1, 2)], [(1, 1, 1), (1, 1, 2)])
    assert (job.incident["replay"], "kernel" in job.incident["summary"]) == ("passed", False)


def test_all_ranks_wait_for_the_count_of_a_commit_in_the_replay(run):
    job = run(
        """
        from rankwatch import _native

        init()
        state = rankwatch.State(step=0)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            rank == 1 and gpu.fake_fail_assertion()
            dist.all_reduce(ones())
            sync()
        time.sleep(rank)
        state.commit()
        note("left", standing=_native.await_count(0))
        dist.all_reduce(ones())
        sync()
        """,
        "--restarts=1",
    )
    assert (job.statuses, job.incident["kind"]) == ([0, 0], "cuda_error")
    assert [note["standing"] for note in job.notes("left")] == ["good", "good"]
