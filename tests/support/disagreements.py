"""Programs whose ranks disagree. The same tests run on Gloo and on NCCL."""

import pytest

CALLS = """
    init()
    # Rank 0 sends nothing in this one, which must not switch the comparison off.
    dist.all_to_all_single(ones(3), ones(3 * rank), [0, 1, 2], [rank] * 3)
    pair = dist.new_group([1, 2])
    if rank:
        dist.barrier(pair)
    # Loading a GPU kernel waits for the whole GPU, so the tensors are made first.
    x, integers, longer = ones(), ones(dtype=torch.int32), ones(1 << 22)
    sync()
    # Until both of the others have made their call, it would be a tie.
    let_others_block(2)
    with handler():
        if rank == 2:
            {odd}  # odd
        else:
            {usual}  # usual
        sync()
        time.sleep(600)
"""


class Disagreements:
    @pytest.mark.parametrize(
        ("usual", "odd", "words"),
        [
            pytest.param(
                "dist.all_reduce(x)",
                "dist.all_reduce(integers)",
                ["4 x float32", "4 x int32"],
                marks=pytest.mark.core,
            ),
            ("dist.all_reduce(x)", "dist.all_reduce(longer)", ["4 x float32", "4194304 x float32"]),
            pytest.param(
                "dist.reduce(x, 1)",
                "dist.reduce(x, 1, dist.ReduceOp.MAX)",
                ["sum, root 1", "max, root 1"],
                marks=pytest.mark.core,
            ),
            pytest.param(
                "dist.broadcast(x, 0)",
                "dist.broadcast(x, 2)",
                ["root 0", "root 2"],
                marks=pytest.mark.slow,
            ),
            ("dist.all_reduce(x)", "dist.barrier()", ["all_reduce", "barrier"]),
        ],
    )
    def test_a_mismatch_shows_both_signatures_and_both_lines(self, run, usual, odd, words):
        job = run(CALLS.format(usual=usual, odd=odd), "--grace=3s")
        assert (job.incident["kind"], job.incident["culprits"]) == ("mismatch", [2])
        for expected in [*words, job.place("# odd"), job.place("# usual")]:
            assert expected in job.incident["summary"]
        assert (job.own_line(0), job.own_line(2)) == (job.line("# usual"), job.line("# odd"))
        # Gloo aborts a rank that receives more than it expects.
        assert job.noted("fault") == [rank for rank in range(3) if job.statuses[rank] != -6]
        assert all(note["tainted"] for note in job.notes("fault"))

    @pytest.mark.parametrize(
        ("usual", "odd"),
        [
            ("rank and dist.all_reduce(x, group=pair)", "dist.all_reduce(integers, group=pair)"),
            ("rank and dist.send(x, 2)", "dist.recv(integers, 1)"),
        ],
    )
    @pytest.mark.slow
    def test_two_ranks_that_disagree_are_both_culprits(self, run, usual, odd):
        job = run(CALLS.format(usual=usual, odd=odd))
        job.assert_fault("mismatch", [1, 2], heard_by=[0, 1, 2])

    def test_a_silent_mismatch_in_the_last_call_fails_the_job(self, run):
        job = run(
            """
            init()
            dist.all_reduce(ones(dtype=[torch.float32, torch.int32][rank]))
            sync()
            os._exit(0)
            """,
            ranks=2,
        )
        assert (job.incident["kind"], job.statuses) == ("mismatch", [1, 1])

    def test_a_collective_on_rank_0_alone(self, run):
        job = run(
            """
            init()
            x = ones()
            with handler():
                if rank == 0:
                    dist.broadcast(x, 0)  # alone
                dist.all_reduce(x)  # all
                sync()
                time.sleep(600)
            """
        )
        job.assert_fault("mismatch", [0], heard_by=[0, 1, 2])
        assert job.place("# alone") in job.incident["summary"]
        assert job.place("# all") in job.incident["summary"]

    @pytest.mark.parametrize(
        "skip", ["if rank == 1 and step == 7: break", "if rank == 1 and step == 3: continue"]
    )
    @pytest.mark.slow
    def test_uneven_batches_and_a_skipped_backward(self, run, skip):
        job = run(
            f"""
            init()
            model = DDP(torch.nn.Linear(4, 4).to(device))
            with handler():
                for step in range(8):
                    loss = model(ones()).sum()
                    {skip}
                    loss.backward()
                sync()
            """
        )
        job.assert_fault("left", [1])
        behind, ahead = (job.cohort(rank)["calls"][-1]["call"].split("#")[1] for rank in (1, 0))
        assert f"rank 1: {behind}; ranks 0, 2: {ahead}" in job.incident["summary"]

    @pytest.mark.core
    def test_both_ends_send_first(self, run):
        job = run(
            """
            init()
            x, y = ones(1 << 25), ones(1 << 25)
            with handler():
                if rank < 2:
                    dist.send(x, 1 - rank)  # send
                    dist.recv(y, 1 - rank)
                dist.barrier()
            """
        )
        job.assert_fault("deadlock", [0, 1], heard_by=[0, 1, 2])
        assert "rank 0 waits for rank 1 in send #1 to rank 1" in job.incident["summary"]
        assert "rank 1 waits for rank 0 in send #1 to rank 0" in job.incident["summary"]

    @pytest.mark.parametrize("connected", [True, False])
    def test_two_groups_in_opposite_order(self, run, connected):
        job = run(
            f"""
            init()
            x, groups = ones(), [dist.new_group(), dist.new_group()]
            for group in groups * {connected}:
                dist.all_reduce(x, group=group)
            with handler():
                for group in reversed(groups) if rank == 1 else groups:
                    dist.all_reduce(x, group=group)
                sync()
            """
        )
        job.assert_fault("deadlock", [1], heard_by=[0, 1, 2])
