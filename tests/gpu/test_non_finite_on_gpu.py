"""The GPU itself finds the numbers that have gone bad, and the slot then stays unsealed."""

import pytest
from support import non_finite
from support.slots import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", non_finite.CASES)
def test_only_what_was_finite_and_is_trained_counts(case, capfd):
    on_ranks(1, lambda _: case("cuda"))
    assert "cannot compile" not in capfd.readouterr().err


@pytest.mark.parametrize("ending", ["", "dist.destroy_process_group()"])
def test_a_restart_goes_back_to_the_last_good_commit(run, ending):
    job = run(f"{non_finite.TRAINING}    {ending}", "--restarts=2", launcher="run", ranks=2)
    non_finite.assert_rolled_back(job)


def test_a_job_that_is_only_observed_goes_on(run):
    job = run(non_finite.TRAINING, "--policy=observe", launcher="run", ranks=2)
    assert job.incident["kind"] == "non_finite"
    assert job.noted("done") == [0, 1]
