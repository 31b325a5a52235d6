"""The replay of a `cuda_error` names the kernel and the line that launched it."""

import re
from pathlib import Path

import pytest
from support.jobs import TIMEOUT, eventually

pytestmark = pytest.mark.gpu

SOURCE = (Path(__file__).parents[1] / "support" / "bad_kernels.py").read_text().splitlines()
MARKS = {
    found[1]: (found[2], number)
    for number, line in enumerate(SOURCE, 1)
    if (found := re.search(r"  # (\w+): (.*)", line)) and found[1] != "noqa"
}


@pytest.mark.parametrize("part", range(5))
def test_twenty_faults_are_each_put_on_their_kernel_and_line(start, part):
    assert len(MARKS) == 20
    faults = list(MARKS)[part::5]
    job = start(
        f"train({', '.join(faults)})",
        "--restarts=8",
        prelude="from bad_kernels import *\n",
        ranks=2,
    )
    eventually(lambda: None not in job.statuses, "the job to end", 3 * TIMEOUT)
    job.finish()
    print(*(incident["summary"] for incident in job.incidents), sep="\n")
    assert job.noted("done") == [0, 1]
    for fault, incident in zip(sorted(faults * 2, key=faults.index), job.incidents, strict=True):
        kernel, line = MARKS[fault]
        assert re.search(rf"({kernel}).*, launched at bad_kernels.py:{line} ", incident["summary"])
        assert (incident["culprits"], incident["origin"]) == ([1], "compute")
    assert [incident["replay"] for incident in job.incidents] == ["recurred", "passed"] * 4
