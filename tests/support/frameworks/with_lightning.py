import importlib
import os
import signal

import recipe
import torch
import torchmetrics
from recipe import options

L = importlib.import_module(options.get("package", "lightning.pytorch"))


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = recipe.make_model()
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        recipe.reach("train", self.global_step)
        self.log("loss", loss, on_epoch=True, batch_size=recipe.BATCH, sync_dist=True)
        self.mean(loss.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        recipe.reach("backward", self.global_step)
        if stage:
            recipe.reach("second", self.global_step)
        return loss

    def validation_step(self, batch):
        loss = self.model(**batch).loss
        if not self.trainer.sanity_checking:
            recipe.reach("evaluate", self.global_step)
        self.log("held_out", loss, batch_size=recipe.BATCH, sync_dist=True)

    def on_train_epoch_start(self):
        self.optimizers().param_groups[0]["weight_decay"] += float(torch.rand(())) / 10

    def on_train_epoch_end(self):
        self.optimizers().param_groups[0]["weight_decay"] *= float(torch.rand(()))
        metrics = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
        recipe.note("epoch", number=self.current_epoch, metrics=metrics)

    def on_save_checkpoint(self, checkpoint):
        recipe.reach("save", self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(
            [parameter for parameter in self.parameters() if parameter.requires_grad], 1e-3
        )
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}, decay]


def make_loader():
    more = {"batch_size": recipe.BATCH, "collate_fn": recipe.collate, **options.get("loader", {})}
    kind = torch.utils.data.DataLoader
    if options.get("stateful"):
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    if options.get("stream"):
        return kind(recipe.Stream(), **more)
    return kind(recipe.make_data(), shuffle=True, **more)


def make_callbacks(stage):
    callbacks = []
    if "checkpoint" in options:
        callbacks.append(L.callbacks.ModelCheckpoint(f"out-{stage}", **options["checkpoint"]))
    if "patience" in options:
        callbacks.append(L.callbacks.EarlyStopping("held_out", 1e9, options["patience"]))
    if options.get("average"):
        callbacks.append(L.callbacks.EMAWeightAveraging(decay=0.5))
    if options.get("callback"):
        import rankwatch

        callbacks.append(rankwatch.lightning.Callback())
    return callbacks


def fit(stage):
    ranks = options["ranks"]
    shape = {"devices": ranks}
    if recipe.on_gpu:
        # With --share-gpu each rank is the first of its host.
        shape, os.environ["NODE_RANK"] = {"devices": 1, "num_nodes": ranks}, os.environ["RANK"]
    arguments = {
        "accelerator": "gpu" if recipe.on_gpu else "cpu",
        "strategy": "ddp" if ranks > 1 else "auto",
        "max_epochs": recipe.EPOCHS,
        "accumulate_grad_batches": recipe.ACCUMULATE,
        "enable_checkpointing": "checkpoint" in options,
        "logger": False,
        **options.get("arguments", {}),
    }
    trainer = L.Trainer(callbacks=make_callbacks(stage), **shape, **arguments)
    held_out = torch.utils.data.DataLoader(recipe.make_data(4), 2, collate_fn=recipe.collate)
    last = options.get("from checkpoint") and "last"
    with recipe.outcome():
        trainer.fit(module, make_loader(), held_out, ckpt_path=last)
    recipe.reach("end", trainer.global_step)
    recipe.note("result", name=stage, value=[recipe.fingerprint(module), trainer.global_step])


if options.get("own handler"):
    signal.signal(signal.SIGTERM, lambda *_: recipe.note("own handler"))
module = Module()
for stage in range(options.get("stages", 1)):
    fit(stage)
