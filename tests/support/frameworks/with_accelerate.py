import recipe
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=recipe.ACCUMULATE)
model = recipe.make_model()
optimizer = torch.optim.AdamW(
    [parameter for parameter in model.parameters() if parameter.requires_grad], 1e-3
)
data = recipe.make_data()
loader = torch.utils.data.DataLoader(data, recipe.BATCH, shuffle=True, collate_fn=recipe.collate)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
with recipe.outcome():
    for number, batch in enumerate(loader):
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            recipe.reach("train", number // recipe.ACCUMULATE)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
recipe.note("result", name=0, value=recipe.fingerprint(model))
accelerator.end_training()
