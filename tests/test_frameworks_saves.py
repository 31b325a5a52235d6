"""What the callbacks do with the save of another job."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from rankwatch._integrations.settings import of_huggingface, of_lightning
from rankwatch._state.compare import settings
from support.slots import forked
from support.trainers import SCRIPTS

pytestmark = pytest.mark.slow
SAMPLES = Path(__file__).parent / "samples"
#: From runs without rankwatch. The samples were written after six steps.
AFTER_EIGHT_STEPS = {
    "trainer": [-0.0642069, -0.1456144, 0.8616979, 0.4098539],
    "lightning": [-0.2549914, -0.3888176, 0.4728262, 0.3549269],
}


def changed(then, now):
    return [change.name for change in settings.changes(then[0], now[0])]


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_an_early_save_resumes_and_a_newer_checkpoint_wins(run, tmp_path, framework):
    pytest.importorskip({"trainer": "transformers"}.get(framework, framework))

    def train(folder, **options):
        job = run(
            (SCRIPTS / "small.py").read_text(),
            f"--state-dir={tmp_path / folder}",
            prelude="",
            ranks=1,
            env={"SMALL": json.dumps({"framework": framework, **options})},
        )
        assert job.statuses == [0]
        lines = job.stdout.splitlines()
        return job, [int(line.split()[-1]) for line in lines if line.startswith("trains at")]

    for folder in ("one", "two"):
        shutil.copytree(SAMPLES / f"{framework}-format-1", tmp_path / folder)
    job, steps = train("one", steps=8, output=f"{tmp_path}/out")
    assert steps == [6, 7]
    assert job.said("too old to hold its job's settings")
    assert job.said("max_steps was 6 and is 8")
    found = json.loads(job.stdout.rpartition("weights ")[2])
    assert found == pytest.approx(AFTER_EIGHT_STEPS[framework], abs=1e-5)

    job, steps = train("two", steps=9, checkpoint=f"{tmp_path}/out/checkpoint-8")
    assert steps == [8]
    assert job.said("checkpoint is at step 8")


@forked
def test_what_shapes_a_trainers_result_is_a_setting(tmp_path):
    import peft
    import transformers

    def read(dropout=0.1, alpha=8, token=1, **arguments):
        shape = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 9, "resid_pdrop": dropout}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
        targets = ["c_attn", "c_fc"]
        model = peft.get_peft_model(
            model, peft.LoraConfig(lora_alpha=alpha, target_modules=targets)
        )
        given = transformers.TrainingArguments(**{"output_dir": tmp_path} | arguments, use_cpu=True)
        data = [{"input_ids": torch.tensor([token, 2])}] * 4
        return of_huggingface(transformers.Trainer(model, given, train_dataset=data))

    first = read()
    free = {"logging_steps": 3, "run_name": "b", "save_steps": 7, "per_device_eval_batch_size": 1}
    assert read(output_dir=tmp_path / "b", hub_token="hush", **free) == first
    assert changed(first, read(max_steps=5, dataloader_num_workers=1)) == []
    assert changed(first, read(token=3)) == ["the data"]
    assert changed(first, read(alpha=16)) == ["model.base_model.adapter default.lora_alpha"]
    assert any(name.endswith("config.resid_pdrop") for name in changed(first, read(dropout=0.2)))
    shaping = {"per_device_train_batch_size": 3, "warmup_steps": 2, "max_grad_norm": 0.5, "seed": 1}
    assert set(changed(first, read(**shaping))) == set(shaping)


@forked
def test_what_shapes_lightnings_result_is_a_setting():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, smoothing, log_every, dropout):
            super().__init__()
            self.save_hyperparameters(ignore="dropout")
            self.layers = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout(dropout))

        def on_train_start(self):
            self.found = of_lightning(self.trainer)

        def training_step(self, batch):
            return self.layers(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def read(smoothing=0.0, log_every=1, dropout=0.1, scale=1.0, **arguments):
        module = Module(smoothing, log_every, dropout)
        data = torch.utils.data.TensorDataset(torch.arange(4.0)[:, None] * scale)
        arguments = {"max_steps": 1, "barebones": True, "accelerator": "cpu"} | arguments
        lightning.Trainer(**arguments).fit(module, torch.utils.data.DataLoader(data, 2))
        return module.found

    first = read()
    assert changed(first, read(log_every=5, max_steps=2)) == []
    assert changed(first, read(smoothing=0.1, dropout=0.2, scale=2.0, gradient_clip_val=1)) == [
        "gradient_clip_val",
        "hparams.smoothing",
        "the data",
        "model.layers.1.p",
    ]
