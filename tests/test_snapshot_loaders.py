"""torchdata's loader goes on with the same batches, and leaves the generators as they would be."""

import pytest
import torch
from support.slots import Slots
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

ROWS = list(range(12))


class Stream(data.IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 8:
            self.position += 1
            yield self.position
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


KINDS = {
    "shuffle": lambda: {"dataset": ROWS, "shuffle": True},
    "generator": lambda: {"dataset": ROWS, "shuffle": True, "generator": torch.Generator()},
    "distributed": lambda: {"dataset": ROWS, "sampler": data.DistributedSampler(ROWS, 2, 1)},
    "stateful": lambda: {"dataset": ROWS, "sampler": StatefulDistributedSampler(ROWS, 2, 1)},
    "stream": lambda: {"dataset": Stream()},
}
WORKERS = {
    "none": {},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def build(kind, workers):
    torch.manual_seed(0)
    loader = StatefulDataLoader(batch_size=4, **KINDS[kind](), **WORKERS[workers])
    return {"loader": loader, "epoch": 0, "seen": []}


def iterate(values, commit):
    """Commits at every point where a script might."""
    commit()
    while values["epoch"] < 3:
        getattr(values["loader"].sampler, "set_epoch", int)(values["epoch"])
        for batch in values["loader"]:
            values["seen"].append((values["epoch"], batch.tolist(), torch.rand(()).item()))
            commit()
        values["epoch"] += 1
        commit()
    return values["seen"]


def cases():
    for kind in KINDS:
        for workers in WORKERS:
            is_quick = workers == "none" or (kind, workers) == ("shuffle", "two")
            yield pytest.param(kind, workers, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("kind", "workers"), list(cases()))
def test_a_loader_resumes_from_any_commit(kind, workers):
    expected = iterate(build(kind, workers), lambda: None)
    values, commits = build(kind, workers), []
    assert iterate(values, lambda: commits.append(Slots().commit(values))) == expected
    for number, slots in enumerate(commits[:7]):
        values = slots.restore(build(kind, workers))
        # A second fault comes before the loader has been used again.
        values = Slots().commit(values).restore(build(kind, workers))
        assert iterate(values, lambda: None) == expected, f"from commit {number}"


def test_a_loader_that_cannot_resume_exactly_says_so(capfd):
    def build():
        return {"loader": StatefulDataLoader(ROWS, sampler=data.RandomSampler(ROWS))}

    values, again = build(), build()
    next(iter(values["loader"]))
    iter(again["loader"])
    Slots().commit(values).restore(again)
    said = capfd.readouterr().err
    assert "its RandomSampler has no state_dict" in said
    assert "an iterator of loader was made before State()" in said
