"""The other rank gets `Fault` wherever it waits in NCCL."""

import pytest

FAILURES = {"poison": ("poison(); sync()", "cuda_error"), "kill": ("die()", "died")}

SWAP = (
    "[work.wait() for work in dist.batch_isend_irecv("
    "[dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, y, 1 - rank)])]"
)
#: What both ranks do first, and where the survivor then waits for the culprit.
PLACES = {
    "synchronize": ("init()", "dist.all_reduce(x); sync()"),
    "item": ("init()", "dist.all_reduce(x); x[0].item()"),
    "connecting": ("init(connect=False)", "dist.all_reduce(x); sync()"),
    "first_transfer": ("init()", "dist.recv(x, 1 - rank); sync()"),
    "batch": (f"init(); {SWAP}", f"{SWAP}; sync()"),
}

SCRIPT = """
x, y = ones(), ones()
{setup}
sync()
let_others_block({culprit})
with handler():
    if rank == {culprit}:
        {failure}
    {wait}  # waiting
dist.destroy_process_group()
note("destroyed")
"""


@pytest.mark.parametrize(
    ("place", "failure", "culprit"),
    [
        ("synchronize", "kill", 1),
        ("item", "poison", 1),
        ("connecting", "kill", 1),
        ("connecting", "poison", 0),
        ("first_transfer", "poison", 1),
        ("batch", "kill", 1),
    ],
)
def test_the_survivor_gets_fault(run, place, failure, culprit):
    (setup, wait), (code, kind), survivor = PLACES[place], FAILURES[failure], 1 - culprit
    job = run(SCRIPT.format(setup=setup, wait=wait, failure=code, culprit=culprit))
    job.assert_fault(kind, [culprit])
    living = [survivor] if kind == "died" else [0, 1]
    assert job.noted("destroyed") == sorted(job.noted("fault") + job.noted("error")) == living
    assert job.statuses == [1 if rank in living else -9 for rank in range(2)]
    assert all(fault["tainted"] for fault in job.notes("fault"))
    assert job.own_line(survivor) == job.line("# waiting")


@pytest.mark.core
def test_a_cancelled_split_does_not_abort_the_survivor(run):
    job = run(
        """
        init(device_id=torch.device("cuda:0"))
        let_others_block()
        if rank == 1:
            die()
        with handler():
            dist.new_group()
        # Nothing shows that torch's watchdog has looked. It does so at least once a second.
        time.sleep(2)
        dist.destroy_process_group()
        note("destroyed")
        """
    )
    job.assert_fault("died", [1])
    assert "Aborting process" not in job.stderr
    assert (job.noted("destroyed"), job.statuses) == ([0], [1, -9])


@pytest.mark.core
def test_nccl_works_again_if_no_context_is_dead(run):
    job = run(
        """
        init()
        let_others_block()
        with handler():
            if rank == 1:
                rankwatch.notify("start again")
            dist.all_reduce(x := ones())
            note("garbage", value=x[0].item())
        dist.destroy_process_group()
        init()
        dist.all_reduce(x := ones())
        note("sum", value=x[0].item())
        dist.destroy_process_group()
        """
    )
    job.assert_fault("declared", [1])
    assert job.noted("garbage") == []
    assert [note["value"] for note in job.notes("sum")] == [2, 2]
    assert job.statuses == [0, 0]
