import deepspeed
import recipe
import torch

# Only inference uses this operator, and compiling it takes a minute.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
model = recipe.make_model()
engine, _, loader, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 1e-3
    ),
    training_data=recipe.make_data(),
    collate_fn=recipe.collate,
    config={
        "train_micro_batch_size_per_gpu": recipe.BATCH,
        "gradient_accumulation_steps": recipe.ACCUMULATE,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1 << 23},
    },
)
with recipe.outcome():
    for batch in loader:
        loss = engine(**batch).loss
        recipe.reach("train", engine.global_steps)
        engine.backward(loss)
        engine.step()
recipe.note("result", name=0, value=recipe.fingerprint(model))
