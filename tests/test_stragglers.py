"""Stragglers in real jobs. The simulator, where time is exact, has the limits."""

import socket

import pytest
from support.histories import events_of, history, summary_of
from support.jobs import eventually

LOOP = """
import logging

class Slow(logging.Handler):
    def emit(self, record):
        time.sleep(0.06)

logger = logging.Logger("train")
logger.addHandler(Slow())
init()
model = DDP(torch.nn.Linear(8, 1).to(device))
if rank == 1 and SLOW:
    model.module.weight.register_hook(lambda grad: time.sleep(0.06))  # culprit
stop, step = ones(1) * 0, 0
while not stop:
    model(torch.randn(4, 8, device=device)).sum().backward()
    if rank == 0 and not SLOW:
        logger.warning("a step")
    step += 1
    stop += (folder / "stop").exists() or step == STEPS
    dist.all_reduce(stop)
"""


@pytest.mark.slow
def test_a_slow_backward_pass_reaches_the_log_and_the_history(start):
    job = start(f"SLOW, STEPS = True, None\n{LOOP}")
    eventually(lambda: job.said("straggler"), "a straggler")
    (job.folder / "stop").touch()
    assert set(job.finish().statuses) == {0} and job.incidents == []
    (line,) = job.said()
    assert f"rank 1 on {socket.gethostname()}" in line and f"at {job.place('# culprit')}" in line
    reports = job.folder / "rankwatch-reports"
    (event,) = [event for event in events_of(reports) if event["event"] == "straggler"]
    assert line == f"rankwatch: straggler: {event['summary']}"
    (found,) = summary_of(reports)["stragglers"]
    assert (found["ranks"], found["hosts"]) == ([1], [socket.gethostname()])
    assert 0 < found["cost"] <= 1 and found["place"].startswith(job.place("# culprit"))
    assert "rank 1 on" in history(reports, "--html", job.folder / "page.html").stdout
    assert "rank 1 on" in (job.folder / "page.html").read_text()


@pytest.mark.slow
def test_a_rank_that_logs_in_every_step_is_not_named(run):
    run(f"SLOW, STEPS = False, 110\n{LOOP}", ranks=2).assert_healthy()
