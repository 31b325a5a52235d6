"""`rankwatch restart`. The simulator has its races."""

import json
import re
import subprocess

import pytest
from support.histories import events_of, summary_of
from support.jobs import RANKWATCH, eventually
from support.trainers import SCRIPTS

SCRIPT = """
import helper
init(connect=False)
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
state = rankwatch.State(model=model, optimizer=optimizer, step=0)
note("resumed", step=state.step)
stop = torch.zeros(1)
while not stop:
    stop += (folder / "stop").exists()
    dist.all_reduce(stop)
    state.step += 1
    note("step", step=state.step, version=helper.VERSION, lr=optimizer.param_groups[0]["lr"])
    state.commit()
    time.sleep(0.05)
"""


def restart(job, *options):
    """Other tests' jobs run beside this one."""

    def run(*words):
        return subprocess.run([*RANKWATCH, *words], capture_output=True, text=True, timeout=120)

    if not hasattr(job, "name"):
        lines = run("restart", "none").stderr.splitlines()
        (job.name,) = [line.split()[0] for line in lines if str(job.folder) in line]
    return run("restart", job.name, *options)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def train(start, tmp_path):
    """Returns the job, once it has made a step, and its helper module."""

    def train(*options, **more):
        helper = tmp_path / "helper.py"
        helper.write_text("VERSION = 1\n")
        prelude = f"from kit import *\nsys.path.append({str(tmp_path)!r})\n"
        return start(SCRIPT, *options, prelude=prelude, ranks=2, **more).wait_for("step"), helper

    return train


def finish(job):
    """Returns the last step's note, once it has seen that each step was made once."""
    (job.folder / "stop").touch()
    assert set(job.finish().statuses) == {0}
    steps = [note for note in job.notes("step") if note["rank"] == 0]
    assert [note["step"] for note in steps] == list(range(1, len(steps) + 1))
    return steps[-1]


def test_edited_code_goes_on_from_the_next_commit_once_it_compiles(train):
    job, helper = train("--restarts=1", "--state-dir=state")
    helper.write_text("VERSION = (\n")
    result = restart(job)
    assert result.returncode == 2 and f"{helper}:1: SyntaxError" in result.stderr
    assert job.noted("resumed") == [0, 1]

    helper.write_text("VERSION = 22\n")
    result = restart(job)
    assert result.returncode == 0, result.stderr
    assert finish(job)["version"] == 22 and job.incidents == []
    commit = job.notes("resumed")[-1]["step"]
    assert f"from commit {commit}." in result.stdout
    events = events_of(job.folder / "state")
    (event,) = [event for event in events if event["event"] == "restart"]
    assert (event["reason"], event["restarts_used"], event["commit"]) == ("requested", 0, commit)
    summary = summary_of(job.folder / "state")
    assert summary["requested_restarts"] == [event["time"]]
    assert summary["badput"]["redone"] == 0 and summary["badput"]["restart"] > 0


@pytest.mark.slow
def test_a_script_that_fails_at_once_leaves_a_save_of_the_last_step(train, run):
    job, helper = train("--state-dir=state", launcher="run")
    helper.write_text("raise KeyError('a typo')\n")
    result = restart(job)
    assert result.returncode == 1 and re.search("KeyError.*a typo.*job ends", result.stderr, re.S)
    assert job.finish().statuses == [1] and job.said("warning") == []
    body = SCRIPT.replace("import helper", "").partition("stop =")[0]
    later = run(body, f"--state-dir={job.folder / 'state'}", ranks=2)
    assert later.notes("resumed")[0]["step"] == job.notes("step")[-1]["step"]


@pytest.mark.slow
def test_other_settings_need_resume_anyway_and_a_job_with_no_save_waits_for_that(train):
    job, _ = train()
    edit(job.script, "lr=0.1", "lr=0.25")
    result = restart(job)
    assert result.returncode == 1
    assert all(words in result.stderr for words in ("0.25", "--resume-anyway", "waits 10 min"))
    eventually(lambda: job.said("waits 10 min"), "the job to wait")
    assert restart(job, "--resume-anyway").returncode == 0
    assert finish(job)["lr"] == 0.25


@pytest.mark.slow
def test_a_library_that_the_fork_server_holds_is_read_again(start, tmp_path):
    library = tmp_path / "site-packages" / "timm.py"
    library.parent.mkdir()
    library.write_text(
        "import os\nVERSION = 1\nopen(f'{__file__}.{os.getpid()}.imported', 'w').close()\n"
    )
    path = {"PYTHONPATH": f"{library.parent}:{__file__.rpartition('/')[0]}/support"}
    body = SCRIPT.replace("import helper", "import timm as helper")
    job = start(body, "--restarts=1", ranks=1, env=path).wait_for("step")
    eventually(lambda: len(list(library.parent.glob("*.imported"))) == 2, "the fork server")
    assert restart(job).returncode == 0 and job.said("cold") == []
    edit(library, "VERSION = 1", "VERSION = 22")
    assert restart(job).returncode == 0
    assert finish(job)["version"] == 22 and job.said(f"{library} has changed")


@pytest.mark.slow
def test_a_trainers_arguments_are_checked_and_its_limit_may_change(start):
    pytest.importorskip("accelerate")
    small = {"SMALL": json.dumps({"framework": "trainer", "steps": 10**6})}
    script = (SCRIPTS / "small.py").read_text()
    job = start(script, "--restarts=1", prelude="", ranks=1, env=small)
    eventually(lambda: "trains at 1" in job.stdout, "a step")
    edit(job.script, "learning_rate=0.1", "learning_rate=0.1, max_grad_norm=7")
    result = restart(job)
    assert result.returncode == 1 and "max_grad_norm was 1" in result.stderr
    steps = job.stdout.count("trains at") + 3
    job.script.write_text(script.replace("max_steps=steps", f"max_steps={steps}"))
    assert restart(job).returncode == 0 and job.finish().statuses == [0]
    assert re.findall(r"trains at (\d+)", job.stdout) == list(map(str, range(steps)))


@pytest.mark.slow
def test_a_job_with_no_state_is_left_alone(start):
    job = start("note('began')\nwait_for('never', [0])", ranks=1).wait_for("began")
    result = restart(job)
    assert result.returncode == 2 and "no rankwatch.State" in result.stderr
    assert job.statuses == [None]
