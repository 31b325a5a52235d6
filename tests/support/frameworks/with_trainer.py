import recipe
import transformers
from recipe import options


class Trainer(transformers.Trainer):
    def compute_loss(self, model, *args, **kwargs):
        result = super().compute_loss(model, *args, **kwargs)
        recipe.reach("train" if model.training else "evaluate", self.state.global_step)
        if stage and model.training:
            recipe.reach("second", self.state.global_step)
        return result

    def _save(self, *args, **kwargs):
        recipe.reach("save", self.state.global_step)
        super()._save(*args, **kwargs)


def train(stage):
    callbacks = []
    if options.get("callback"):
        import rankwatch

        callbacks.append(rankwatch.huggingface.Callback())
    if "patience" in options:
        callbacks.append(transformers.EarlyStoppingCallback(options["patience"], 1e9))
    arguments = {
        "output_dir": f"out-{stage}",
        "use_cpu": not recipe.on_gpu,
        "num_train_epochs": recipe.EPOCHS,
        "per_device_train_batch_size": recipe.BATCH,
        "gradient_accumulation_steps": recipe.ACCUMULATE,
        "learning_rate": 1e-3,
        "warmup_steps": 2,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "metric_for_best_model": "loss",
        "save_strategy": "no",
        "ddp_find_unused_parameters": False,
        **options.get("arguments", {}),
    }
    trainer = Trainer(
        model,
        transformers.TrainingArguments(**arguments),
        data_collator=recipe.collate,
        train_dataset=recipe.Stream() if options.get("stream") else recipe.make_data(),
        eval_dataset=recipe.make_data(4),
        callbacks=callbacks,
    )
    checkpoint = None
    if options.get("from checkpoint"):
        checkpoint = transformers.trainer_utils.get_last_checkpoint(f"out-{stage}")
    try:
        with recipe.outcome():
            trainer.train(resume_from_checkpoint=checkpoint)
    finally:
        if options.get("save on the way out"):
            trainer.save_model("last")
    recipe.reach("end", trainer.state.global_step)
    kept = ("step", "epoch", "loss", "eval_loss", "train_loss", "learning_rate", "total_flos")
    log = [{key: entry[key] for key in kept if key in entry} for entry in trainer.state.log_history]
    recipe.note("result", name=stage, value=[recipe.fingerprint(model), log])


model = recipe.make_model()
for stage in range(options.get("stages", 1)):
    train(stage)
