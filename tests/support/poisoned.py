"""Trains on data that has bad samples, and trains a twin on data that never had their batches."""

from kit import *  # noqa: F403
from kit import DDP, dist, note, os, rank, rankwatch, size, torch
from torch.utils import data

attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
BATCH = 2


class Samples(data.Dataset):
    """Each epoch has samples of its own. `bad` says how some of them fail."""

    def __init__(self, bad, is_noisy=True):
        self.bad, self.noise = bad, torch.rand if is_noisy else torch.ones

    def __getitem__(self, index):
        if self.bad.get(index) == "load":
            raise OSError(f"cannot read sample {index}")
        noise = self.noise(3) * (torch.nan if self.bad.get(index) == "nan" else 0.1)
        return {"x": torch.tensor([index / 50, 1, rank]) + noise, "index": index}


class Batches:
    """Batch `b` of epoch `e` begins with sample `1000 * e + 100 * rank + BATCH * b`."""

    def __init__(self, count, without=()):
        self.epoch, self.count, self.without = 0, count, frozenset(without)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for batch in range(self.count):
            if (self.epoch, batch) not in self.without:
                first = 1000 * self.epoch + 100 * rank + BATCH * batch
                yield list(range(first, first + BATCH))

    def __len__(self):
        return len(list(iter(self)))


class Model(torch.nn.Module):
    def __init__(self, bad):
        super().__init__()
        torch.manual_seed(0)
        self.bad, self.hidden, self.head = bad, torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)

    def forward(self, x, index):
        if any(self.bad.get(one) == "raise" for one in index.tolist()):
            raise ValueError("a bad sample")
        hidden = self.hidden(x)
        if any(self.bad.get(one) == "overflow" for one in index.tolist()):
            hidden = hidden * 1e38 * 1e38
        return {"loss": self.head(torch.dropout(hidden, 0.2, self.training)).pow(2).mean()}


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).tolist()


def train(bad, without, keep, *, batches, accumulate=1, every=1, after_commit=None, **more):
    model = DDP(Model(bad)) if size > 1 else Model(bad)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    sampler = Batches(batches, without)
    loader = more.pop("kind", data.DataLoader)(Samples(bad), batch_sampler=sampler, **more)
    state = keep(model=model, optimizer=optimizer, loader=loader, epoch=0, step=0)
    while state.epoch < 2:
        sampler.set_epoch(state.epoch)
        for number, batch in enumerate(loader, 1):
            dist.barrier()  # No rank fails before the others have made the last commit.
            model(**batch)["loss"].backward()
            if number % accumulate == 0 or number == len(loader):
                optimizer.step()
                optimizer.zero_grad()
                state.step += 1
                if state.step % every == 0:
                    state.commit()
                    if after_commit:
                        after_commit(state.step)
        state.epoch += 1
    return weights(model)


class Unwatched:
    def __init__(self, **values):
        vars(self).update(values, commit=lambda: None)


def compare(bad, without, after_commit=None, **options):
    """`without` has the epoch and the number of each batch that is expected to be left out."""
    found = train(bad, (), rankwatch.State, after_commit=after_commit, **options)
    note("done", found=found, expected=train({}, without, Unwatched, **options))


def with_trainer(bad, without, callbacks, batches, accumulate):
    import transformers

    class Unsized(Batches):
        """Trainer takes all epochs to be as long as the first, and the twin's are not."""

        __len__ = None

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            # Accelerate loads a batch ahead, and what that has drawn cannot be taken back.
            samples = Samples(bad, is_noisy=False)
            sampler = (Unsized if without else Batches)(batches, without)
            return self.accelerator.prepare(data.DataLoader(samples, batch_sampler=sampler))

    steps = 2 * -(-batches // accumulate)
    arguments = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "max_steps": steps}
    arguments |= {"gradient_accumulation_steps": accumulate, "learning_rate": 0.01}
    model = Model(bad)
    Trainer(model, transformers.TrainingArguments("out", **arguments), callbacks=callbacks).train()
    return weights(model)


def with_lightning(bad, without, callbacks, batches, accumulate):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.model(**batch)

        def train_dataloader(self):
            sampler = Batches(batches, without)
            sampler.set_epoch(self.current_epoch)
            sampler.sampler = sampler  # Lightning calls `set_epoch` on that.
            return data.DataLoader(Samples(bad), batch_sampler=sampler, generator=torch.Generator())

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    module = Module()
    module.model = Model(bad)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    arguments = {"max_epochs": 3, "accumulate_grad_batches": accumulate, "callbacks": callbacks}
    # Only then does Lightning ask the twin's loader for each epoch's length.
    arguments["reload_dataloaders_every_n_epochs"] = int(not callbacks)
    trainer = lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **arguments, **quiet)
    trainer.fit(module, val_dataloaders=data.DataLoader(Samples({}), sampler=range(2)))
    return weights(module)
