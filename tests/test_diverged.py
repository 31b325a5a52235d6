"""Replicas that differ: bit flips, scripts that let them drift, and healthy jobs that look so."""

import os

import pytest

PRELUDE = "from replicas import *\ninit(connect=False)\n"
FLIPS = int(os.environ.get("FLIPS", 4))
COMMITS = int(os.environ.get("COMMITS", 32))
#: With this variable set, each healthy model has a job of its own, whose commits are quicker.
ALONE = ["plain", "join", "ignored", "pairs", "own", "zero", "fsdp", "hsdp"]


def by_attempt(job):
    return sorted(job.incidents, key=lambda incident: incident["attempt"])


def verdicts(job):
    return [(one["kind"], one["culprits"], one["commit"], one["replay"]) for one in by_attempt(job)]


def assert_exact(job):
    assert set(job.statuses) == {0}
    results = [note for note in job.notes("done") if note["attempt"] == len(job.incidents)]
    assert [note["is_exact"] for note in results] == [True] * job.ranks


@pytest.mark.core
def test_each_flip_is_pinned_on_its_rank_and_undone(run):
    """The last one is in the job's last commit."""
    script = f"compare(lambda: DDP(network()), {FLIPS + 1}, flip_at_random)"
    job = run(script, f"--restarts={FLIPS}", prelude=PRELUDE)
    flips = job.notes("flipped")
    assert len(flips) == FLIPS
    for flip, incident in zip(flips, by_attempt(job), strict=True):
        is_checked = not flip["is_finite"] and not flip["tensor"].endswith(".step")
        assert incident["kind"] == ("non_finite" if is_checked else "diverged")
        assert (incident["culprits"], incident["commit"]) == ([flip["rank"]], flip["commit"])
        assert f": {flip['tensor']}, " in incident["summary"] and incident["replay"] == "passed"
    assert_exact(job)
    assert job.said("warning") == []


@pytest.mark.slow
def test_of_two_ranks_the_replay_names_one_and_a_script_that_does_it_uses_no_restart(run):
    job = run(
        """
        def make():
            model = network()
            model.unused = nn.ParameterList([torch.zeros(1 << 19)])
            model.forward = model[:3].forward
            return DDP(model, find_unused_parameters=True)

        def spoil(state):
            if (attempt, state.step, rank) == (0, 2, 0):
                flip(state.model.module.unused[0], 400_000)
            if (attempt, state.step, rank) == (1, 3, 1):
                state.model.module[2].bias.data[0] = float("inf")
            if state.step >= 5:
                state.model.module[0].bias.data += rank
            dist.barrier()
            if (attempt, state.step, rank) == (3, 8, 1):
                die()

        train(make, 10, rankwatch.State, spoil)
        """,
        *["--restarts=3", "--max-skips=1"],
        prelude=PRELUDE,
        ranks=2,
    )
    assert job.statuses == [0, 0]
    assert verdicts(job) == [
        ("diverged", [0], 2, "passed"),
        ("non_finite", [1], 3, "passed"),
        ("diverged", [0, 1], 5, "recurred"),
        ("died", [1], 8, "passed"),
    ]
    assert job.said("no longer are: model.module.unused.0, between ranks 0, 1")
    assert by_attempt(job)[0]["summary"].endswith("the replay shows that rank 0 was wrong")
    (warning,) = job.said("the script does it")
    assert "model.module.0.bias" in warning
    assert len(job.said("restart 3 of 3")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("only", ALONE if "ALONE" in os.environ else [None])
def test_healthy_jobs_raise_nothing_and_are_still_compared(run, only):
    job = run(
        f"""
        state = healthy({COMMITS}, {only!r})
        if rank == size - 1:
            flip(state.idle[0].module[2].weight if {only!r} else state.models["hsdp"][2].weight)
        state.commit()
        """,
        prelude=PRELUDE,
        ranks=4 if only in (None, "pairs", "hsdp") else 2,
    )
    assert (set(job.statuses), job.incidents) == ({0}, [])
    assert job.noted("healthy") == list(range(job.ranks))
    # In a long run, rank 0's extra work can make it a straggler.
    (warning,) = set(job.said()) - set(job.said("straggler: "))
    flipped = "idle.0.module.2.weight" if only else "models.hsdp.2.weight, between ranks 1, 3."
    assert flipped in warning and "There is no restart" in warning


@pytest.mark.slow
def test_under_hsdp_the_replay_tells_a_rank_from_its_replica(run):
    job = run(
        """
        def spoil(state):
            if (attempt, state.step, rank) == (0, 2, 3):
                flip(state.optimizer.state[state.model[0].weight]["exp_avg"])

        compare(lambda: sharded(network(), 2, 2), 4, spoil)
        """,
        "--restarts=1",
        prelude=PRELUDE,
        ranks=4,
    )
    assert verdicts(job) == [("diverged", [3], 2, "passed")]
    assert "optimizer.state.0.exp_avg, between ranks 1, 3" in job.incident["summary"]
    assert_exact(job)


@pytest.mark.slow
def test_a_rank_that_goes_wrong_anew_in_each_replay_ends_the_job(run):
    job = run(
        """
        def spoil(state):
            if (state.step, rank) == (2, 1):
                flip(state.model.module[0].weight, bit=attempt)

        train(lambda: DDP(network()), 5, rankwatch.State, spoil)
        """,
        "--restarts=9",
        prelude=PRELUDE,
    )
    assert verdicts(job) == [("diverged", [1], 2, "recurred")] * 3
    assert 0 not in job.statuses and job.said("the same ranks diverged after the same commit 3")


DRIFTS = {
    "goes through the DDP wrapper": ("", "step(model.module if n > 1 else model, optimizer)", 3),
    "all ranks begin alike": ("", "step(model.module, optimizer)", 2),
    "model averager": (
        "from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager"
        "; averager = PeriodicModelAverager(2)",
        "model.module(torch.randn(3, 4)).sum().backward(); optimizer.step(); "
        "averager.average_parameters(model.parameters()); optimizer.zero_grad()",
        2,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("words", DRIFTS)
def test_a_drift_that_is_no_flip_is_one_warning(run, words):
    setup, line, ranks = DRIFTS[words]
    job = run(
        f"""
        {setup}
        model = DDP(network())
        optimizer = adam(model)
        torch.manual_seed(rank)
        state = rankwatch.State(model=model.module, optimizer=optimizer)
        for n in range(6):
            {line}
            state.commit()
        """,
        "--restarts=2",
        prelude=PRELUDE,
        ranks=ranks,
    )
    assert (set(job.statuses), job.incidents) == ({0}, [])
    (warning,) = job.said()
    assert "the replicas have diverged in model.0.weight and other" in warning and words in warning
