"""Fits a line with Trainer or Lightning. The samples of the callbacks' saves come from this.

`SMALL` is a JSON object of options. It prints the step at which it trains, and the final weights.
"""

import json
import os

import rankwatch
import torch

options = json.loads(os.environ["SMALL"])
steps, checkpoint = options["steps"], options.get("checkpoint")
torch.manual_seed(0)
data = [{"x": row} for row in torch.randn(12, 3)]
line = torch.nn.Linear(3, 1)


def loss_of(batch, step):
    print("trains at", step, flush=True)
    return (line(batch["x"]) - 1).pow(2).mean()


def with_trainer():
    import transformers

    class Model(torch.nn.Module):
        def forward(self, x):
            return {"loss": loss_of({"x": x}, trainer.state.global_step)}

    model = Model()
    model.line = line
    arguments = transformers.TrainingArguments(
        options.get("output", "out"),
        max_steps=steps,
        per_device_train_batch_size=2,
        learning_rate=0.1,
        lr_scheduler_type="constant",
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="steps" if "output" in options else "no",
        save_steps=steps,
    )
    callbacks = [rankwatch.huggingface.Callback()]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=checkpoint)


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return loss_of(batch, self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.1)

    module = Module()
    module.line = line
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callbacks = [rankwatch.lightning.Callback()]
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, callbacks=callbacks, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(data, 2), ckpt_path=checkpoint)
    if "output" in options:
        trainer.save_checkpoint(f"{options['output']}/checkpoint-{steps}")


{"trainer": with_trainer, "lightning": with_lightning}[options["framework"]]()
print("weights", json.dumps([*line.weight.flatten().tolist(), line.bias.item()]))
