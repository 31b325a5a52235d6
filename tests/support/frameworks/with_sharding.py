"""Trains a tiny model under a sharder, with Trainer or Lightning.

The recipe's `sharder` is fsdp1, fsdp2 or zero1 to zero3. The frameworks allow those only on a GPU,
so on Gloo this talks them into the CPU. Rank 0 writes the final weights, gathered.
"""

import os

import recipe
import torch
import torch.distributed as dist
from recipe import options
from torch import nn

SHARDER, CPU = options["sharder"], torch.device("cpu")
STAGE = int(SHARDER[-1]) if SHARDER.startswith("zero") else 0
OPTIONS = options.get("sharding", {})

if STAGE:
    import deepspeed

    # Only inference uses this operator, and compiling it takes a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(7), nn.Linear(7, 7)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("noise", torch.zeros(()), persistent=False)

    def forward(self, hidden):
        if self.training:
            self.calls += 1
            self.noise += float(torch.rand(())) / 8
        shift = float(self.calls) / 50 + float(self.noise)
        return hidden + nn.functional.dropout(self.inner(self.norm(hidden)), 0.1) + shift


class Model(nn.Module):
    """No size divides by two. The first and the last weight are tied, and one may be frozen."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(31, 7)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(7, 31)
        self.head.weight = self.table.weight
        self.blocks[0].inner.weight.requires_grad_(OPTIONS.get("use_orig_params") is False)
        if options.get("other weights"):
            nn.init.constant_(self.blocks[0].inner.weight, 0.5)

    def forward(self, input_ids, labels):
        scores = self.head(self.blocks(self.table(input_ids % 31))).float()
        return {"loss": nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten() % 31)}


def zero_config():
    sizes = {"reduce_bucket_size": 64, "allgather_bucket_size": 64}
    if STAGE == 3:
        sizes |= {"sub_group_size": 64, "stage3_param_persistence_threshold": 10}
    config = {"zero_optimization": {"stage": STAGE, **sizes, **OPTIONS}}
    return config | {"zero_force_ds_cpu_optimizer": False} | options.get("deepspeed", {})


def with_trainer():
    import accelerate
    import transformers

    if not recipe.on_gpu:
        state, kind = accelerate.PartialState, accelerate.DistributedType.MULTI_GPU
        state._prepare_backend = lambda *_, **__: ("gloo", kind)
        state.set_device = lambda self: setattr(self, "device", CPU)
        transformers.training_args.is_torch_bf16_gpu_available = lambda: True

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            result = super().compute_loss(model, *args, **kwargs)
            recipe.reach("train" if model.training else "evaluate", self.state.global_step)
            return result

    if STAGE:
        automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
        config = dict.fromkeys([*automatic, "gradient_clipping"], "auto")
        config |= {"bf16": {"enabled": "auto"}}
        sharding = {"deepspeed": config | zero_config(), "optim": "adamw_torch"}
    else:
        config = {"version": int(SHARDER[-1]), "transformer_layer_cls_to_wrap": "Block"}
        sharding = {"fsdp": True, "fsdp_config": config | {"sync_module_states": False} | OPTIONS}
    arguments = transformers.TrainingArguments(
        "out",
        num_train_epochs=recipe.EPOCHS,
        per_device_train_batch_size=recipe.BATCH,
        gradient_accumulation_steps=recipe.ACCUMULATE,
        learning_rate=1e-2,
        weight_decay=0.1,
        warmup_steps=2,
        eval_strategy="epoch",
        save_strategy="no",
        dataloader_pin_memory=False,
        **sharding | options.get("arguments", {}),
    )
    callbacks = []
    if options.get("callback"):
        import rankwatch

        callbacks.append(rankwatch.huggingface.Callback())
    data = {"train_dataset": recipe.make_data(), "eval_dataset": recipe.make_data(4)}
    trainer = Trainer(Model(), arguments, recipe.collate, callbacks=callbacks, **data)
    trainer.train()
    return trainer.model


def lightning_strategy():
    from lightning.pytorch import strategies

    if STAGE:

        class Zero(strategies.DeepSpeedStrategy):
            def setup_environment(self):
                self.parallel_devices = [torch.device("cpu", 0)] * options["ranks"]
                self.set_world_ranks()
                self._init_deepspeed_distributed()

        if recipe.on_gpu:
            return strategies.DeepSpeedStrategy(config=zero_config())
        return Zero(config=zero_config(), process_group_backend="gloo")
    if SHARDER == "fsdp2":
        return strategies.ModelParallelStrategy(options["ranks"], 1)

    class Fsdp(strategies.FSDPStrategy):
        def _setup_model(self, model):
            wrap = torch.distributed.fsdp.FullyShardedDataParallel
            precision = self.mixed_precision_config
            given = {"sharding_strategy": self.sharding_strategy, "mixed_precision": precision}
            return wrap(model, device_id=CPU, **given, **self.kwargs)

    return (strategies.FSDPStrategy if recipe.on_gpu else Fsdp)(auto_wrap_policy={Block}, **OPTIONS)


def with_lightning():
    import lightning.pytorch as L
    from torch.distributed.fsdp import fully_shard

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def configure_model(self):
            if SHARDER == "fsdp2":
                for part in (*self.model.blocks, self.model):
                    fully_shard(part, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            recipe.reach("train", self.global_step)
            return loss

        def validation_step(self, batch):
            self.model(**batch)

        def configure_optimizers(self):
            trained = [one for one in self.trainer.model.parameters() if one.requires_grad]
            optimizer = torch.optim.AdamW(trained, 1e-2)
            cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
            return [optimizer], [{"scheduler": cosine, "interval": "step"}]

    callbacks = []
    if options.get("callback"):
        import rankwatch

        callbacks.append(rankwatch.lightning.Callback())
    shape = {"accelerator": "cpu", "devices": options["ranks"]}
    if recipe.on_gpu:
        # With --share-gpu each rank is the first of its host.
        shape = {"accelerator": "gpu", "devices": 1, "num_nodes": options["ranks"]}
        os.environ["NODE_RANK"] = os.environ["RANK"]
    trainer = L.Trainer(
        **shape,
        strategy=lightning_strategy(),
        max_epochs=recipe.EPOCHS,
        accumulate_grad_batches=recipe.ACCUMULATE,
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
        callbacks=callbacks,
        **options.get("arguments", {}),
    )
    loader = torch.utils.data.DataLoader
    data = loader(recipe.make_data(), recipe.BATCH, shuffle=True, collate_fn=recipe.collate)
    trainer.fit(Module(), data, loader(recipe.make_data(4), 2, collate_fn=recipe.collate))
    return trainer.strategy.model if SHARDER == "fsdp1" else trainer.lightning_module


def gathered(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())) if STAGE else torch.no_grad():
        whole = model.state_dict().items()
        return {key: getattr(one, "full_tensor", one.clone)().cpu() for key, one in whole}


weights = gathered({"trainer": with_trainer, "lightning": with_lightning}[options["framework"]]())
if recipe.rank() == 0:
    torch.save(weights, "weights.pt")
dist.barrier()
