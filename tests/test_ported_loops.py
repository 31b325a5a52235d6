"""Well-known training loops, ported to a State, end bit for bit as they do without faults."""

import pytest

KILLS = """
import hashlib, random
attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))

def kill_at(*place):
    places = json.loads(os.environ["KILLS"])
    if rank == size - 1 and attempt < len(places) and list(place) == places[attempt]:
        die()

def finish(model, *values):
    digest = hashlib.sha256(repr(values).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    note("done", digest=digest.hexdigest())
    dist.destroy_process_group()
"""

IMAGENET = """
from torch.utils import data

class Images(data.Dataset):
    def __init__(self, count, augment):
        self.images = torch.randn(count, 3, 8, 8)
        self.augment = augment

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        if self.augment:
            image = image.roll(int(torch.randint(8, ())), 1)
            image = image.flip(2) if random.random() < 0.5 else image
        return image, index % 4

def train(loader, model, optimizer, state):
    model.train()
    for i, (images, target) in enumerate(loader):
        kill_at("train", state.epoch, i)
        loss = torch.nn.functional.cross_entropy(model(images), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state.losses.append((i, loss.item()))
        state.commit()

@torch.no_grad()
def validate(loader, model, epoch):
    model.eval()
    right = torch.zeros(1)
    for i, (images, target) in enumerate(loader):
        kill_at("validate", epoch, i)
        right += (model(images).argmax(1) == target).sum()
    dist.all_reduce(right)
    return right.item()

def main():
    init()
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(), nn.Linear(144, 4)]
    model = DDP(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.1)
    training, held_out = Images(32, True), Images(16, False)
    sampler = data.DistributedSampler(training)
    loader = data.DataLoader(training, 4, sampler=sampler, num_workers=2)
    val_sampler = data.DistributedSampler(held_out, shuffle=False, drop_last=True)
    val_loader = data.DataLoader(held_out, 4, sampler=val_sampler, num_workers=1)
    state = rankwatch.State(
        model=model, optimizer=optimizer, scheduler=scheduler, loader=loader,
        epoch=0, best=0, losses=[],
    )
    for state.epoch in range(state.epoch, 3):
        sampler.set_epoch(state.epoch)
        train(loader, model, optimizer, state)
        state.best = max(validate(val_loader, model, state.epoch), state.best)
        scheduler.step()
    finish(model, state.best, state.losses)

main()
"""

NANOGPT = """
init()
torch.manual_seed(1337 + rank)
tokens = torch.arange(500) * 7 % 16

def get_batch():
    rows = torch.stack([tokens[i : i + 9] for i in torch.randint(len(tokens) - 9, (4,))])
    return rows[:, :-1], rows[:, 1:]

def loss_of(model, x, y):
    return torch.nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())

@torch.no_grad()
def estimate_loss():
    raw_model.eval()
    loss = loss_of(raw_model, *get_batch()).item()
    raw_model.train()
    return loss

nn = torch.nn
raw_model = nn.Sequential(nn.Embedding(16, 8), nn.Dropout(0.1), nn.Linear(8, 16))
model = DDP(raw_model)
optimizer = torch.optim.AdamW(model.parameters())
iter_num, best_val_loss = 0, 1e9
X, Y = get_batch()
state = rankwatch.State(model=model, optimizer=optimizer, loop=(iter_num, best_val_loss, X, Y))
iter_num, best_val_loss, X, Y = state.loop
while True:
    state.loop = iter_num, best_val_loss, X, Y
    state.commit()
    for group in optimizer.param_groups:
        group["lr"] = 0.1 / (1 + iter_num)
    if iter_num % 4 == 0 and rank == 0:
        best_val_loss = min(best_val_loss, estimate_loss())
    for micro_step in range(2):
        kill_at(iter_num, micro_step)
        model.require_backward_grad_sync = micro_step == 1
        loss = loss_of(model, X, Y) / 2
        X, Y = get_batch()
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    iter_num += 1
    if iter_num > 10:
        break
finish(model, iter_num, best_val_loss)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "kills"),
    [
        (IMAGENET, '[["train", 0, 2], ["validate", 1, 1], ["train", 2, 0], ["train", 2, 3]]'),
        (NANOGPT, "[[3, 1], [4, 0], [10, 1]]"),
    ],
    ids=["imagenet", "nanogpt"],
)
def test_kills_leave_no_trace(start, script, kills):
    plain = start(KILLS + script, ranks=2, launcher="python", env={"KILLS": "[]"})
    killed = start(KILLS + script, "--restarts=4", ranks=2, env={"KILLS": kills})
    assert (plain.finish().statuses, killed.finish().statuses) == ([0, 0], [0, 0])
    assert len(killed.notes("failing")) == kills.count("[") - 1
    expected, found = (
        {note["rank"]: note["digest"] for note in job.notes("done")} for job in (plain, killed)
    )
    assert len(expected) == 2
    assert found == expected
    assert not killed.said("warning")


def test_a_forgotten_loader_is_pointed_out_and_a_plain_counter_refused(run):
    job = run(
        """
        init()
        rows, step = torch.utils.data.TensorDataset(torch.arange(6)), 0
        state = rankwatch.State(step=step)
        looked_at = iter(torch.utils.data.DataLoader([1, 2]))
        next(looked_at)
        for batch in torch.utils.data.DataLoader(rows):
            state.commit()
        for _ in range(2):
            step += 1
            state.commit()
            note("committed")
        """,
        ranks=1,
    )
    (warning,) = job.said("warning")
    assert "a DataLoader of TensorDataset is in mid-epoch" in warning
    assert "Write state.step in its place" in job.stderr
    assert (job.statuses, job.noted("committed")) == ([1], [])
