"""The pool, with blocks that the GPU digests and copies. And standbys that hold GPU memory."""

import pytest
import test_pool
import test_standby
from support.jobs import eventually

pytestmark = pytest.mark.gpu


def test_a_host_keeps_one_copy_of_what_is_frozen_and_three_of_what_is_trained(start):
    test_pool.test_a_host_keeps_one_copy_of_what_is_frozen_and_three_of_what_is_trained(start)


@pytest.mark.parametrize("change", ["merge", "average", "own", "flip"])
def test_what_only_seems_frozen_or_equal_is_kept_as_it_is(run, change):
    test_pool.test_what_only_seems_frozen_or_equal_is_kept_as_it_is(run, change)


def test_the_standbys_take_over_and_the_weights_are_the_same(start):
    test_standby.test_the_standbys_take_over_and_the_weights_are_the_same(start, "run", "cuda")


def test_a_job_that_runs_out_of_gpu_memory_restarts_without_standbys_and_for_free(start):
    job = start(test_standby.TRAINING, "--standby=script", "--restarts=1", ranks=2)
    eventually(lambda: job.said("of GPU memory besides"), "a standby")
    ahead = test_standby.of_attempt(job, "top", 1)
    (job.folder / "full").touch()
    assert test_standby.of_attempt(job, "resumed", 1)[0]["worker"] != ahead[0]["worker"]
    test_standby.assert_exact(job, "cuda", "nccl")
    assert job.said("This uses no restart") and len(job.notes("top")) == 6
