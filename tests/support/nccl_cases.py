"""Tests that run both on real NCCL and on the fake GPU, with any number of ranks."""

import pytest

# The peer stays away, so the collective is pending when torch's watchdog next looks at it.
CERTAIN_ABORT = """
    init()
    x = ones()
    with handler():
        if rank == 1:
            work = dist.all_reduce(x, async_op=True)
            poison()
            time.sleep(1)
            sync()
        wait_for("handled", [1])
        dist.all_reduce(x)
        sync()
    if rank == 1:
        # From torch 2.15, an error that this thread meets is one for the watchdog to abort on.
        with contextlib.suppress(RuntimeError):
            work.wait()
    # Nothing shows that the watchdog has looked. It does so at least once a second.
    time.sleep(2)
    note("alive")
"""

FAILURES = {
    "assert": ("poison('assert'); sync()", "cuda_error"),
    "address": ("poison('address'); sync()", "cuda_error"),
    "kill": ("die()", "died"),
}

#: What all ranks do first, and where the others then wait for the culprit.
PLACES = {
    "synchronize": ("init()", "dist.all_reduce(x); torch.cuda.synchronize()"),
    "item": ("init()", "dist.all_reduce(x); x[0].item()"),
    "connecting": ("init(connect=False)", "dist.all_reduce(x); sync()"),
    "first_transfer": ("init()", "dist.send(x, 1) if rank == 0 else dist.recv(x, 1); sync()"),
    "replay": ("init(); graph = captured(lambda: dist.all_reduce(x))", "graph.replay(); sync()"),
    "batch": ("init(); pass_round(x, y)", "pass_round(x, y); sync()"),
    "replayed_batch": (
        "init(); pass_round(x, y); graph = captured(lambda: pass_round(x, y))",
        "graph.replay(); sync()",
    ),
}

_WAITING = """
x, y = ones(), ones()
{setup}
sync()
let_others_block({culprit})
with handler():
    if rank == {culprit}:
        {failure}
    while True: {wait}  # waiting
dist.destroy_process_group()
note("destroyed")
"""


def assert_survivors_get_fault(run, place, failure, culprit=1, **more):
    (setup, wait), (code, kind) = place, FAILURES[failure]
    job = run(_WAITING.format(setup=setup, wait=wait, failure=code, culprit=culprit), **more)
    job.assert_fault(kind, [culprit])
    living = [rank for rank in range(job.ranks) if kind != "died" or rank != culprit]
    assert job.noted("destroyed") == sorted(job.noted("fault") + job.noted("error")) == living
    assert job.statuses == [1 if rank in living else -9 for rank in range(job.ranks)]
    for fault in job.notes("fault"):
        assert fault["tainted"]
        assert fault["rank"] == culprit or job.own_line(fault["rank"]) == job.line("# waiting")


def assert_poisoned_rank_cleans_up_and_talks(run, how, **more):
    job = run(
        f"""
        init()
        side = torch.cuda.Stream()
        pinned = torch.ones(1 << 16).pin_memory()
        with torch.cuda.stream(side):
            copied = pinned.to("cuda", non_blocking=True)
        shared = ones(1 << 16)
        shared.record_stream(side)
        let_others_block()
        with handler():
            if rank == 1:
                poison({how!r})
                sync()
            dist.all_reduce(shared)
            sync()
        del pinned, copied, shared
        dist.destroy_process_group()
        dist.init_process_group("gloo")
        messages = [None] * size
        dist.all_gather_object(messages, f"hello from {{rank}}")
        note("talked", messages=messages)
        dist.destroy_process_group()
        """,
        **more,
    )
    job.assert_fault("cuda_error", [1])
    hellos = [f"hello from {rank}" for rank in range(job.ranks)]
    assert [note["messages"] for note in job.notes("talked")] == [hellos] * job.ranks
    assert set(job.statuses) == {0}


class Survivors:
    def test_a_poisoned_rank_that_never_syncs_is_noticed(self, run):
        job = run(
            """
            init()
            let_others_block()
            if rank == 1:
                poison("address")
                wait_for("handled", set(range(size)) - {1})
                sys.exit()
            with handler():
                dist.all_reduce(ones())
                sync()
            """
        )
        job.assert_fault("cuda_error", [1])
        assert "illegal memory access" in job.incident["summary"]
        assert set(job.statuses) == {1}

    @pytest.mark.core
    def test_nccl_works_again_if_no_context_is_dead_but_not_an_old_graph(self, run):
        job = run(
            """
            init()
            x = ones()
            graph = captured(lambda: dist.all_reduce(x))
            let_others_block()
            with handler():
                if rank == 1:
                    rankwatch.notify("start again")
                dist.all_reduce(x)
                note("garbage", value=x[0].item())
            dist.destroy_process_group()
            init()
            try:
                graph.replay()
            except rankwatch.Fault:
                note("refused")
            del graph
            dist.all_reduce(x := ones())
            note("sum", value=x[0].item())
            dist.destroy_process_group()
            """
        )
        job.assert_fault("declared", [1])
        assert (job.noted("garbage"), job.noted("refused")) == ([], [*range(job.ranks)])
        assert [note["value"] for note in job.notes("sum")] == [job.ranks] * job.ranks
        assert set(job.statuses) == {0}

    @pytest.mark.core
    def test_a_replay_counts_as_the_collectives_that_it_holds(self, run):
        job = run(
            """
            init()
            x, y = ones(), ones()

            def twice():
                dist.all_reduce(x)
                # A watchdog that polls in this time must not break the capture.
                time.sleep(0.2)
                dist.all_reduce(x)

            graph, copying = captured(twice), captured(lambda: y.copy_(x))
            graph.replay()
            for _ in range(1 + rank):
                copying.replay()
            note("sum", value=y[0].item())
            wait_for("sum", range(size))
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
            with handler():
                if rank == 1:
                    # It outlasts the timeout, and then the rank hangs.
                    with rankwatch.phase("slow", timeout="4s"):
                        note("slow")
                        wait_for("handled", [0])
                wait_for("slow", [1])
                graph.replay()
                sync()
            copying.replay()
            note("copied")
            dist.destroy_process_group()
            """
        )
        job.assert_fault("timeout", [1], heard_by=[*range(job.ranks)])
        assert job.cohort(0)["doing"] == "waiting in a CUDA graph replay #5"
        assert job.notes("fault")[0]["at"] - job.notes("slow")[0]["at"] > 3.5
        assert [note["value"] for note in job.notes("sum")] == [job.ranks**2] * job.ranks
        assert job.noted("copied") == [*range(job.ranks)]
        assert set(job.statuses) == {1}
