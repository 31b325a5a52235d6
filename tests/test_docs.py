"""The manual's examples run, and it names everything that there is.

The examples of launchers and frameworks run in the tests of those.
"""

import os
import re
import signal
import subprocess
import textwrap

import pytest
import rankwatch
from support.jobs import RANKWATCH, eventually
from support.manual import PAGES, ROOT, examples

#: What the examples take for granted. Rank 1 is killed in its fourth step.
SETTING = """
from torchdata.stateful_dataloader import StatefulDataLoader

init()
model = DDP(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader, epochs, steps = StatefulDataLoader(range(3)), 2, 6
calls, MyOwnError = itertools.count(), KeyError

def train_one_step(batch=None):
    dist.barrier()
    if (os.environ["TORCHELASTIC_RESTART_COUNT"], rank, next(calls)) == ("0", 1, 3):
        die()
    model(ones(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    note("step")

def evaluate(): note("evaluated")
def save_checkpoint(): pass
"""


def run_example(run, example, *options):
    job = run(SETTING + textwrap.dedent(example), "--restarts=1", *options, ranks=2)
    assert (job.statuses, job.incident["culprits"]) == ([0, 0], [1])
    assert job.noted("step") == [0] * 6 + [1] * 6
    return job


def test_the_readmes_example_resumes(run):
    (example,) = examples("README.md")
    assert "died [1]" in run_example(run, example).stdout


@pytest.mark.slow
def test_the_references_example_resumes(run):
    (example,) = examples("docs/reference.md")
    job = run_example(run, example)
    assert "died [1]" in job.stdout
    assert job.noted("evaluated") == [0, 1]


@pytest.mark.slow
def test_the_examples_of_state_save_and_load(run):
    (saving,), (loading,) = examples("docs/state.md"), examples("docs/saves.md")
    first = run_example(
        run, saving + "note('end', weight=model.module.weight.item())", "--state-dir=s"
    )
    loading = loading.replace("/shared/run-7", str(first.folder / "s"))
    ending = "note('end', weight=model.module.weight.item())"
    second = run(f"{SETTING}import torch.distributed.checkpoint\n{loading}{ending}", ranks=1)
    assert second.notes("end")[0]["weight"] == first.notes("end")[0]["weight"]


@pytest.mark.slow
def test_the_example_of_handlers_mends_a_fault(run):
    (example,) = examples("docs/handlers.md")
    start = "init()\ntry:\n    rank and rankwatch.notify('again')\n    dist.barrier()\n"
    job = run(f"{start}{example}dist.barrier()", ranks=2)
    assert (job.statuses, job.incident["kind"]) == ([0, 0], "declared")


@pytest.mark.slow
def test_the_tutorials_job_survives_a_kill_and_a_preemption(start, tmp_path):
    plain_script, new_loop = examples("docs/tutorial.md")
    script = plain_script[: plain_script.index("for epoch")] + new_loop
    launch_line = examples("docs/tutorial.md", "sh")[-1].replace("run-1", str(tmp_path / "run-1"))
    options = launch_line.removeprefix("rankwatch run").partition("--standalone")[0].split()

    def launch():
        return start(script, *options, ranks=2, launcher="run", prelude="")

    def signal_rank_1(job, number, after):
        eventually(lambda: after in job.stdout, after)
        os.kill(int(re.findall(r"rank 1 is process (\d+)", job.stdout)[-1]), number)

    def biases(job):
        return dict(re.findall(r"epoch (\d): bias (\S+)", job.stdout))

    plain, first = start(plain_script, ranks=2, launcher="torchrun", prelude=""), launch()
    signal_rank_1(first, signal.SIGKILL, after="epoch 0:")
    signal_rank_1(first, signal.SIGTERM, after="epoch 3:")
    assert first.finish().statuses == [143]
    assert len(first.said("rankwatch: died: rank 1")) == 1
    second = launch().finish()
    assert (plain.finish().statuses, second.statuses) == ([0], [0])
    assert len(biases(plain)) == 10
    assert "0" not in biases(second)
    assert biases(first) | biases(second) == biases(plain)


def test_the_reference_names_each_command_option_and_python_name():
    def help_of(*words):
        return subprocess.check_output([*RANKWATCH, *words, "--help"], text=True)

    commands = set(re.findall(r"^  ([a-z]+)  ", help_of(), re.M)) - {"help"}
    options = {option for word in commands for option in re.findall(r" (--[a-z-]+)", help_of(word))}
    names = [
        *(f"rankwatch {command}" for command in commands),
        *(f"`{name}" for name in rankwatch.__all__),
    ]
    reference = (ROOT / "docs/reference.md").read_text()
    assert len(options) > 10
    assert [name for name in [*names, *options - {"--help"}] if name not in reference] == []


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text()):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert broken == []
