"""A spare takes over from a silent host, on NCCL. The hosts are launchers on loopback."""

import os
import signal

import pytest
from support import training
from support.jobs import eventually, free_port, loopback_host
from support.slots import on_ranks

pytestmark = pytest.mark.gpu

TRAINING = """
import training
init(connect=False)
values = training.make(sys.argv[1], "cuda")
state = rankwatch.State(**values)
note("resumed", step=state.step)
while state.step < 40:
    training.learn(values)
    state.step += 1
    note("step", step=state.step, keeper=os.getppid())
    state.commit()
    while state.step == 20 and not (folder / "go on").exists():
        time.sleep(0.01)
    time.sleep(0.05)
note("done", weights=training.fingerprint(state.model))
"""


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_the_weights_are_those_of_an_undisturbed_run(start, tmp_path, how):
    port = free_port()

    def host(number):
        launcher, env = loopback_host(number, port)
        options = "--restarts=1", "--unreachable=3s"
        return start(TRAINING, *options, launcher=launcher, arguments=[how], ranks=2, env=env)

    survivor, victim = host(1), host(2)
    eventually(lambda: len(victim.notes("step")) == 20, "some steps")
    spare = host(3)
    eventually(lambda: spare.said("has its imports done"), "the spare")
    for job in (survivor, victim, spare):
        (job.folder / "go on").touch()
    eventually(lambda: len(victim.notes("step")) >= 25, "more steps")
    for pid in victim.living():
        os.kill(pid, signal.SIGSTOP)

    assert survivor.finish().statuses == spare.finish().statuses == [0]
    assert survivor.incident["kind"] == "unreachable"
    (resumed,) = spare.notes("resumed")
    assert 0 <= len(victim.notes("step")) - resumed["step"] <= 2

    def undisturbed(_):
        return training.fingerprint(training.train(training.make(how, "cuda"), 40)["model"])

    found = [job.notes("done")[0]["weights"] for job in (survivor, spare)]
    assert found == on_ranks(2, undisturbed, "nccl")
