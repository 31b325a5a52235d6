"""`--host-check` decides whether a host is restarted onto. tests/fake_gpu has the GPU's checks."""

import socket

import pytest
from support.jobs import eventually

#: Both ranks fail in each of the first attempts.
FAILING = """
init()
state = rankwatch.State(step=0)
note("began", step=state.step)
state.step += 1
state.commit()
state.commit()
if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < {}:
    raise RuntimeError("a bug")
"""


def site_check(tmp_path, *turns):
    """A command that runs the next of these lines of shell each time, and counts its runs."""
    cases = "".join(f"{number}) {line};;\n" for number, line in enumerate(turns, 1))
    script = tmp_path / "site check"
    script.write_text(f"#!/bin/sh\necho $$ >> runs\ncase $(wc -l < runs) in\n{cases}esac\n")
    script.chmod(0o755)
    return f"--host-check='{script}'"


@pytest.mark.slow
def test_only_a_status_of_the_commands_own_ends_the_job(run, tmp_path):
    check = site_check(
        tmp_path,
        'test -z "$RANKWATCH_TOKEN"',
        "kill -SEGV $$",
        "sleep 1000",
        r"echo checking; printf 'link \033[2Jdown, %s\n' $MY_API_TOKEN >&2; exit 3",
    )
    env = {"RANKWATCH_TOKEN": "hush", "MY_API_TOKEN": "a1b2c3d4e5f6g7h8"}
    options = ["--restarts=9", "--state-dir=state", "--unresponsive=3s", check]
    job = run(FAILING.format(9), *options, ranks=2, env=env)
    assert len((job.folder / "runs").read_text().split()) == 4, "once for the host"
    assert job.noted("began") == [0] * 4 + [1] * 4
    assert 0 not in job.statuses
    assert len(job.said("--host-check command was killed by SIGSEGV")) == 1
    assert len(job.said("--host-check command gave no answer in 3.0 s")) == 1
    (found,) = [incident for incident in job.incidents if incident["kind"] == "unhealthy"]
    assert (found["culprits"], found["culprit_hosts"]) == ([0, 1], [socket.gethostname()])
    for words in [socket.gethostname(), "exited with status 3: link", "down"]:
        assert words in found["summary"]
    assert "\x1b" not in job.stderr
    assert env["MY_API_TOKEN"] not in job.stderr + str(found)
    assert (job.folder / "state/latest").exists()


@pytest.mark.slow
def test_a_command_that_is_not_there_is_a_warning(run):
    job = run(FAILING.format(1), "--restarts=1", "--host-check=./absent --quick", ranks=1)
    assert job.statuses == [0]
    assert job.said("--host-check command ./absent is not a program that can be run")
    assert job.said("--host-check command cannot be run: ./absent: No such file")


@pytest.mark.slow
def test_a_command_that_hangs_ends_with_its_keeper(start, tmp_path):
    job = start(FAILING.format(1), "--restarts=1", site_check(tmp_path, "sleep 1000"), ranks=1)
    eventually((job.folder / "runs").exists, "the command to start")
    job.processes[0].kill()
    job.finish()
    assert job.noted("began") == [0]
