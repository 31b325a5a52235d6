"""A healthy NCCL job is untouched."""

import pytest


@pytest.mark.core
def test_results_are_right_and_nothing_is_said(run):
    job = run(
        """
        init()
        total, late, shared, gathered = ones(1 << 16, rank + 1), ones(), ones(4, rank), ones(8)
        dist.all_reduce(total)
        # Long enough for the keepers to look into the wait.
        time.sleep(rank)
        dist.all_reduce(late, async_op=True).wait()
        dist.broadcast(shared, 1, group=dist.new_group())
        dist.all_gather_into_tensor(gathered, ones(4, rank + 5))
        dist.barrier()
        passed, swapped = ones(4, rank + 7), ones()
        dist.send(passed, 1) if rank == 0 else dist.recv(passed, 0)
        pass_round(ones(4, rank + 9), swapped)
        results = total, late, shared, gathered, passed, swapped
        note("results", values=[sorted(set(result.tolist())) for result in results])
        dist.destroy_process_group()
        """
    )
    job.assert_healthy()
    assert {note["rank"]: note["values"] for note in job.notes("results")} == {
        0: [[3], [2], [1], [5, 6], [7], [10]],
        1: [[3], [2], [1], [5, 6], [7], [9]],
    }


@pytest.mark.slow
def test_a_save_beside_an_open_call_gives_dynamo_no_more_to_compile(run):
    body = """
        from torch._dynamo.utils import counters

        @torch.compile(backend="eager")
        def step(y):
            time.sleep(rank)
            dist.all_reduce(x, async_op=True)
            torch.save(x, folder / f"x{rank}")
            return y * 2

        init()
        x = ones()
        step(torch.ones(2))
        note("result", name="frames", value=counters["frames"]["total"])
        dist.destroy_process_group()
    """
    assert run(body).results == run(body, launcher="python").results != []
