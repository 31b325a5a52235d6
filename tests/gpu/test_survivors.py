"""The other ranks get `Fault` wherever they sit, and the poisoned rank keeps working."""

import pytest
from support import nccl_cases
from support.soak import soak

pytestmark = pytest.mark.gpu

PLACES = {
    **nccl_cases.PLACES,
    "backward": (
        "init(); model = DDP(torch.nn.Linear(4, 4).cuda())\n"
        "for _ in range(3): model(x).sum().backward()",
        "[model(x).sum().backward() for _ in range(10**6)]",
    ),
    "subgroup": (
        "init(); groups = [dist.new_group([0, 1]), None, dist.new_group([1, 2])]\n"
        "for other in (0, 2): rank in (1, other) and dist.all_reduce(x, group=groups[other])",
        "dist.all_reduce(x, group=groups[rank]); sync()",
    ),
    "transfer": (
        "init(); big = ones(1 << 25)\n"
        "dist.send(x, 1) if rank == 0 else dist.recv(x, 1) if rank == 2 else "
        "(dist.recv(x, 0), dist.send(x, 2))",
        "dist.send(big, 1) if rank == 0 else dist.recv(x, 1); sync()",
    ),
}


class TestOnNccl(nccl_cases.Survivors):
    pass


def check(run, place, failure, **more):
    nccl_cases.assert_survivors_get_fault(run, PLACES[place], failure, **more)


@pytest.mark.parametrize("failure", nccl_cases.FAILURES)
@pytest.mark.parametrize("place", PLACES)
def test_the_others_get_fault(run, place, failure):
    check(run, place, failure)


@pytest.mark.parametrize("failure", ["assert", "kill"])
def test_rank_0_fails_before_it_has_given_out_nccls_id(run, failure):
    check(run, "connecting", failure, culprit=0)


@pytest.mark.parametrize("place", ["item", "backward"])
@pytest.mark.parametrize(
    "setting",
    [
        "CUDA_LAUNCH_BLOCKING=1",
        "CUDA_DEVICE_MAX_CONNECTIONS=1",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        "TORCH_NCCL_USE_COMM_NONBLOCKING=1",
        "TORCH_NCCL_BLOCKING_WAIT=1",
        "TORCH_NCCL_ENABLE_TIMING=1",
    ],
)
def test_settings_that_change_how_cuda_waits(run, place, setting):
    check(run, place, "assert", env=dict([setting.split("=")]))


@pytest.mark.parametrize("how", ["assert", "address"])
def test_the_poisoned_rank_cleans_up_and_talks(run, how):
    nccl_cases.assert_poisoned_rank_cleans_up_and_talks(run, how, launcher="run")


def test_the_cancel_lets_a_second_ranks_bad_kernel_run(run):
    job = run(
        """
        init()
        x = ones()
        let_others_block()
        with handler():
            if rank != 1:
                dist.all_reduce(x)
            if rank != 0:
                poison()
            sync()
        dist.destroy_process_group()
        time.sleep(1)
        """
    )
    job.assert_fault("cuda_error", [1], heard_by=[0])
    assert sorted(job.noted("fault") + job.noted("error")) == job.noted("handled") == [0, 1, 2]
    assert "lost its CUDA context after the cancel" in job.cohort(2)["doing"]
    assert job.statuses == [1, 1, 1]


def test_a_training_loop_on_another_thread(run):
    job = run(
        """
        def train():
            x = ones()
            with handler():
                dist.all_reduce(x)
                note("garbage", value=x[0].item())

        init()
        let_others_block()
        if rank == 1:
            die()
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        note("joined")
        """
    )
    job.assert_fault("died", [1])
    assert (job.noted("garbage"), job.noted("joined")) == ([], [0, 2])


def test_a_save_that_waits_for_the_gpu_leaves_the_old_checkpoint(run):
    job = run(
        """
        init()
        x, path = ones(), folder / f"checkpoint{rank}"
        torch.save(x, path)
        let_others_block()
        if rank == 1:
            die()
        with handler():
            dist.all_reduce(x)
            torch.save(x, path)
        note("kept", value=torch.load(path, map_location="cpu").tolist())
        """,
        ranks=2,
    )
    job.assert_fault("died", [1])
    assert job.notes("kept")[0]["value"] == [1, 1, 1, 1]


def test_a_rank_with_nothing_in_flight_is_not_tainted(run):
    job = run(
        """
        init()
        let_others_block()
        if rank == 1:
            die()
        time.sleep(2)
        note("undisturbed")
        with handler():
            dist.all_reduce(ones())
        """,
        ranks=2,
    )
    job.assert_fault("died", [1])
    assert job.noted("undisturbed") == [0]
    assert not job.notes("fault")[0]["tainted"]


def test_faults_at_random_moments_give_one_exception_each_and_no_garbage(run):
    soak(run, turns=12)


def test_both_halves_of_a_mixed_group_are_cancelled(run):
    job = run(
        """
        dist.init_process_group("cpu:gloo,cuda:nccl")
        tensors = [ones(), None, torch.ones(4)]
        dist.all_reduce(tensors[0]), dist.all_reduce(tensors[2])
        let_others_block()
        with handler():
            poison() if rank == 1 else dist.all_reduce(tensors[rank])
            sync()
        dist.destroy_process_group()
        """
    )
    job.assert_fault("cuda_error", [1])
    assert job.statuses == [1, 1, 1]
