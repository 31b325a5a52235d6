"""Who, where and why, on real NCCL."""

import json
import re
import subprocess

import pytest
from support.disagreements import Disagreements
from support.jobs import RANKWATCH

pytestmark = pytest.mark.gpu


class TestOnNccl(Disagreements):
    pass


def test_jobs_that_look_wrong_raise_nothing_and_give_stock_results(run):
    watched = run("import healthy\nhealthy.main()")
    watched.assert_healthy()
    assert watched.results == run("import healthy\nhealthy.main()", launcher="python").results
    assert len(watched.results) == 15 * 3


BAD_KERNEL = """
    init()
    x, freed = ones(), ones(1 << 26)
    dist.all_reduce(freed)
    dist.all_reduce(x, group=(late := dist.new_group()))
    sync()
    # A second tensor on the same memory, which the allocator does not know of.
    storage = torch._C._construct_storage_from_data_pointer(freed.data_ptr(), x.device, 1 << 28)
    dangling = torch.empty(0, device=device).set_(storage)
    whole = ones(1 << 26)
    del freed
    torch.cuda.empty_cache()
    with handler():
        if rank == 1:
            {failure}
            sync()
        dist.all_reduce(whole)
        sync()
"""


@pytest.mark.parametrize(
    ("failure", "origin", "words"),
    [
        (
            "poison('assert')",
            "compute",
            ["CUDA_ERROR_ASSERT", "device-side assert", "index out of bounds"],
        ),
        (
            "poison('address')",
            "compute",
            ["CUDA_ERROR_ILLEGAL_ADDRESS", "no collective was running"],
        ),
        (
            "dist.all_reduce(dangling)",
            "collective",
            ["all_reduce #3 was running on memory that is not"],
        ),
        (
            "dist.all_reduce(x, group=late, async_op=True); time.sleep(1); poison('address')",
            "unknown",
            ["the candidates are all_reduce #2 of group"],
        ),
    ],
)
def test_a_cuda_error_says_where_it_came_from(run, failure, origin, words):
    job = run(BAD_KERNEL.format(failure=failure), ranks=2)
    job.assert_fault("cuda_error", [1])
    said = "\n".join([job.incident["summary"], *job.incident["details"]])
    assert job.incident["origin"] == origin
    for expected in [
        *words,
        "The last collective that finished is all_reduce #",
        "uncorrected ECC errors",
    ]:
        assert expected in said
    uuid = re.search(r"GPU-[0-9a-f-]{36}", said)[0]
    assert uuid in subprocess.check_output(["nvidia-smi", "-L"], text=True)


@pytest.mark.parametrize(
    ("hang", "doing"),
    [
        ("torch.cuda._sleep(1 << 50)", "held up by a GPU kernel that runs before all_reduce #2"),
        ("torch.cuda._sleep(1 << 50); sync()", "waiting for a GPU kernel after all_reduce #1"),
        ("time.sleep(600)", "running Python after all_reduce #1"),
    ],
)
def test_an_endless_kernel_is_told_from_stuck_python(run, hang, doing):
    job = run(
        f"""
        init()
        x = ones()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
        with handler():
            if rank == 1:
                {hang}
            dist.all_reduce(x)
            sync()
        """,
        "--grace=1s",
    )
    job.assert_fault("timeout", [1])
    assert job.cohort(1)["doing"] == doing


def test_a_phase_outlasts_nccls_own_timeout(run):
    job = run(
        """
        init()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
        with rankwatch.phase("save", timeout="1m"):
            time.sleep(5 if rank == 0 else 0)
        dist.all_reduce(ones())
        sync()
        dist.destroy_process_group()
        """
    )
    job.assert_healthy()


def test_eager_connection_and_split_groups(run):
    job = run(
        """
        init(device_id=torch.device("cuda:0"))
        pair = dist.split_group(split_ranks=[[1, 2]])
        if rank:
            dist.all_reduce(ones(), group=pair)
        let_others_block()
        with handler():
            if rank == 1:
                die()
            dist.all_reduce(ones(), group=pair) if rank else dist.new_group([0, 2])
            sync()
        dist.destroy_process_group()
        """
    )
    job.assert_fault("died", [1])
    assert job.statuses == [1, -9, 1]


@pytest.mark.parametrize(
    "kind", ["cuda_error", "died", "left", "unresponsive", "mismatch", "deadlock"]
)
def test_drills(tmp_path, kind):
    result = subprocess.run([*RANKWATCH, "drill", kind], cwd=tmp_path, timeout=240)
    (report,) = (tmp_path / "rankwatch-reports").glob("*.json")
    assert (result.returncode, json.loads(report.read_text())["kind"]) == (0, kind)


def test_a_rank_that_never_reaches_init_is_named(run):
    job = run(
        """
        note("imported")
        if rank == 2:
            time.sleep(600)
        wait_for("imported", range(size))
        with handler():
            init(timeout=timedelta(seconds=5))
        """,
        "--warn-after=2s",
        launcher="run",
    )
    job.assert_fault("timeout", [2])
    assert len(job.said("rank 2 has not reached init_process_group")) == 2
