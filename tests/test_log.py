"""`RANKWATCH_LOG` shows what rankwatch does, in lines that are safe to share."""

import os
import re
import subprocess
import sys

import pytest

LINE = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z \[(\d+)\] [A-Z]+ [\w:]+: (.+)")


def test_the_log_follows_a_job_and_holds_no_secret(run):
    job = run(
        """
        init()
        group = dist.new_group([0], group_desc=os.environ["HF_TOKEN"] + "\\x1b[2J\\nforged")
        dist.all_reduce(ones(), group=group)
        dist.destroy_process_group()
        """,
        ranks=1,
        env={"RANKWATCH_LOG": "warn, rankwatch_worker=trace", "HF_TOKEN": "hush-4f9a1c77e2"},
    )
    job.assert_healthy()
    worker = job.pid("worker", 0)
    lines = [LINE.fullmatch(line) for line in job.stderr.splitlines()]
    said = [line[2] for line in lines if line and int(line[1]) == worker]
    for words in ("connected", "bound a hook", "attached to torch", "op=AllReduce", "call left"):
        assert any(words in line for line in said), words
    assert any(line.startswith("new group") and "\\nforged" in line for line in said)
    assert "hush" not in job.stderr
    assert "\x1b" not in job.stderr
    assert "rankwatch_keeper" not in job.stderr


@pytest.mark.parametrize("value", ["verbose", "rankwatch_worker=loud"])
def test_a_bad_filter_gets_one_warning(value):
    child = [sys.executable, "-c", "import rankwatch._native"]
    script = f"import subprocess, rankwatch._native; subprocess.run({child!r}, check=True)"
    environment = os.environ | {"RANKWATCH_LOG": value}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    [warning] = done.stderr.splitlines()
    assert f"RANKWATCH_LOG={value} is not a log filter" in warning
