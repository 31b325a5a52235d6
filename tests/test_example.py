"""The GPT-2 example, at its tiny size."""

import re
import signal
from pathlib import Path

import pytest
import torch
from support.jobs import eventually
from support.slots import assert_same

ROOT = Path(__file__).parents[1]
SCRIPT = (ROOT / "examples" / "train_gpt2.py").read_text()


@pytest.fixture
def example(start, tmp_path):
    (tmp_path / "text").write_text(SCRIPT)

    def example(arguments, *options, script=SCRIPT, **more):
        arguments = [str(tmp_path / "text"), "--export=weights.pt", "--batch=2", *arguments]
        env = {"CUDA_VISIBLE_DEVICES": ""}
        return start(script, *options, ranks=2, prelude="", arguments=arguments, env=env, **more)

    return example


def starts(job):
    return [int(step) for step in re.findall(r"starting at step (\d+)", job.stdout)]


@pytest.mark.slow
def test_it_learns_through_kills_and_loses_no_evaluation(example):
    kill = "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '1' == os.environ['RANK']: os._exit(9)"
    script = SCRIPT.replace("    model.eval()", f"    {kill}\n    model.eval()")
    job = example(["--steps=40", "--kill-at=25"], "--restarts=2", launcher="run", script=script)
    assert (job.finish().statuses, starts(job)) == ([0], [0, 25, 39])
    assert [incident["culprits"] for incident in job.incidents] == [[1], [1]]
    first, last = map(float, re.findall(r"held out (\S+)", job.stdout))
    assert last < first < 5
    assert "blocks.1.mlp_out.weight" in torch.load(job.folder / "weights.pt")


@pytest.mark.slow
def test_a_preemption_leaves_no_trace_in_the_weights(example, tmp_path):
    arguments, saving = ["--steps=100", "--parallel=fsdp"], f"--state-dir={tmp_path / 'state'}"
    first = example(arguments, saving)
    eventually(lambda: "step 20:" in first.stdout, "some steps")
    first.processes[1].send_signal(signal.SIGTERM)
    assert first.finish().statuses == [143, 143]
    second, plain = (
        example(arguments, saving).finish(),
        example(arguments, launcher="python").finish(),
    )
    assert (second.statuses, plain.statuses) == ([0, 0], [0, 0])
    assert 20 <= starts(second)[0] < 100
    assert_same(*(torch.load(finished.folder / "weights.pt") for finished in (second, plain)))


@pytest.mark.slow
def test_a_damaged_save_stops_the_job_and_stays(example, tmp_path):
    options = [f"--state-dir={tmp_path / 'state'}", "--restarts=1"]
    assert example(["--steps=2"], *options).finish().statuses == [0, 0]
    (file,) = tmp_path.glob("state/save-*/__1_0.distcp")
    file.write_bytes(damaged := file.read_bytes()[:-1])
    job = example(["--steps=4"], *options).finish()
    assert (job.statuses, file.read_bytes()) == ([1, 1], damaged)
    assert job.said("is damaged: __1_0.distcp is cut short")
