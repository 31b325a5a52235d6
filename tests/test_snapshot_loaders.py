"""A loader goes on with the same batches, and leaves the generators as they would be."""

import itertools
import pickle
import random
import threading

import numpy
import pytest
import torch
from rankwatch._state.adapters import loaders
from rankwatch._state.errors import StateError
from support.slots import Slots
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

ROWS = list(range(12))


class Augmented(data.Dataset):
    def __init__(self):
        self.transforms = [{"noise": numpy.random.default_rng(1)}]

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        own = self.transforms[0]["noise"].random()
        return index + torch.rand(()).item() + random.random() + numpy.random.rand() + own


class Stream(data.IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 8:
            self.position += 1
            yield self.position + random.random()
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Buffered(data.IterableDataset):
    """Its order depends on all that it has drawn, from a generator that the script uses too."""

    def __init__(self):
        self.epoch, self.files = 0, list(range(8))

    def __iter__(self):
        self.epoch += 1
        random.shuffle(self.files)
        waiting = list(self.files)
        while waiting:
            yield 100 * self.epoch + waiting.pop(torch.randint(len(waiting), ()))


class Buckets:
    def __init__(self):
        self.order, self.rounds = list(ROWS), 0

    def __iter__(self):
        self.rounds += 1
        random.shuffle(self.order)
        for start in range(0, 12, 4):
            yield random.sample(self.order[start : start + 4], 2 + self.rounds % 2)


KINDS = {
    "shuffle": lambda: {"dataset": Augmented(), "shuffle": True},
    "generator": lambda: {"dataset": ROWS, "shuffle": True, "generator": torch.Generator()},
    "distributed": lambda: {"dataset": ROWS, "sampler": data.DistributedSampler(ROWS, 1, 0)},
    "stateful": lambda: {"dataset": ROWS, "sampler": StatefulDistributedSampler(ROWS, 1, 0)},
    "weighted": lambda: {"dataset": ROWS, "sampler": data.WeightedRandomSampler([1] * 12, 12)},
    "buckets": lambda: {"dataset": Augmented(), "batch_sampler": Buckets(), "batch_size": 1},
    "stream": lambda: {"dataset": Stream()},
    "buffered": lambda: {"dataset": Buffered()},
}
WORKERS = {
    "none": {},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


class LookingAhead(data.DataLoader):
    """As Accelerate's loader does."""

    def __iter__(self):
        batches = super().__iter__()
        batch = next(batches)
        for ahead in batches:
            yield batch
            batch = ahead
        yield batch


CLASSES = {"torch": data.DataLoader, "torchdata": StatefulDataLoader}


def build(maker="torch", kind="shuffle", workers="none"):
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)
    loader = CLASSES.get(maker, maker)(**{"batch_size": 4} | KINDS[kind]() | WORKERS[workers])
    return {"loader": loader, "epoch": 0, "seen": []}


def train(values, batch, *more):
    values["seen"].append((batch.tolist(), torch.rand(()).item(), random.random(), *more))


def epochs(values, count=3):
    while values["epoch"] < count:
        getattr(values["loader"].sampler, "set_epoch", int)(values["epoch"])
        yield


def passing(batches):
    yield from batches


def endless(loader):
    while True:
        yield from loader


def by_epochs(values, commit):
    commit()
    for _ in epochs(values):
        for batch in values["loader"]:
            train(values, batch)
            commit()
        values["epoch"] += 1
        commit()


def numbered(values, commit):
    for _ in epochs(values):
        torch.manual_seed(values["epoch"])
        for number, batch in enumerate(passing(values["loader"]), 1):
            train(values, batch, number)
            commit()
        values["epoch"] += 1


def kept_iterator(values, commit):
    batches = iter(values["loader"])
    while len(values["seen"]) < 10:
        noise = torch.rand(()).item()
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(values["loader"])
            batch = next(batches)
        train(values, batch, noise)
        if len(values["seen"]) > 3:
            commit()


def cycling(values, commit):
    batches = endless(values["loader"])
    while len(values["seen"]) < 8:
        noise = torch.rand(()).item()
        train(values, next(batches), noise)
        commit()


def numbered_cycle(values, commit):
    for number, batch in enumerate(
        itertools.islice(endless(values["loader"]), 8 - len(values["seen"]))
    ):
        train(values, batch, number)
        commit()


def breaking(values, commit):
    for _ in epochs(values):
        for number, batch in enumerate(values["loader"]):
            train(values, batch, number)
            commit()
            if number == 1:
                break
        values["epoch"] += 1
        commit()


def sliced(values, commit):
    for _ in epochs(values):
        for batch in itertools.islice(values["loader"], 2):
            train(values, batch)
            commit()
        values["epoch"] += 1


def iterator_for_each_epoch(values, commit):
    for _ in epochs(values):
        batches = iter(values["loader"])
        while len(values["seen"]) < 2 * values["epoch"] + 2:
            train(values, next(batches))
            commit()
        values["epoch"] += 1
        commit()


def peeking(values, commit):
    held = iter(values["loader"])
    first = next(held).tolist()
    total = sum(batch.sum().item() for batch in values["loader"])
    for _ in epochs(values):
        assert len(next(iter(values["loader"]))) > 1
        for batch in values["loader"]:
            train(values, batch, first, total)
            commit()
        values["epoch"] += 1
        commit()


def one_ahead(values, commit):
    batches = endless(values["loader"])
    batch = next(batches)
    while len(values["seen"]) < 7:
        train(values, batch)
        batch = next(batches)
        commit()


def fetching_below_the_commit(values, commit):
    batches = endless(values["loader"])
    batch = next(batches)
    while len(values["seen"]) < 7:
        train(values, batch)
        commit()
        batch = next(batches)


def dropping_the_first(values, commit):
    for _ in epochs(values):
        batches = iter(values["loader"])
        next(batches)
        for batch in batches:
            train(values, batch)
            commit()
        values["epoch"] += 1


def zipped(values, commit):
    for _ in epochs(values, 2):
        for one, other in zip(values["loader"], values["loader"], strict=True):
            train(values, one + 2 * other)
            commit()
        values["epoch"] += 1


def check(loop, *recipe, picks=slice(None)):
    """From each commit, the run ends like one that no State has touched."""

    def run(values, commit=lambda: None, resume=lambda: None):
        resume()
        loop(values, commit)
        return values["seen"]

    expected = run(build(*recipe))
    values, commits = build(*recipe), []
    seen = run(
        values, lambda: commits.append(Slots().commit(values)), lambda: loaders.follow(values)
    )
    assert seen == expected
    for number, slots in list(enumerate(commits))[picks]:
        # A second fault comes before the loader has been used again, and a third after.
        values = slots.restore(build(*recipe))
        slots, values, later = Slots().commit(values), build(*recipe), []

        def commit(values=values, later=later):
            if later:
                loaders.take(values["loader"])
            else:
                later.append(Slots().commit(values))

        assert run(values, commit, lambda: slots.restore(values)) == expected, f"from {number}"  # noqa: B023
        if later and not values["loader"].num_workers:
            values = build(*recipe)
            assert run(values, resume=lambda: later[0].restore(values)) == expected  # noqa: B023


def recipes():
    for recipe in itertools.product(CLASSES, KINDS, WORKERS):
        maker, kind, workers = recipe
        with_workers = ("buckets", "buffered") if maker == "torch" else ("stateful", "stream")
        if workers == "none" or recipe == ("torch", "shuffle", "persistent"):
            yield recipe
        elif kind in ("shuffle", *with_workers):
            yield pytest.param(*recipe, marks=pytest.mark.slow)


@pytest.mark.parametrize(("maker", "kind", "workers"), list(recipes()))
def test_a_loader_resumes_from_any_commit(maker, kind, workers):
    check(by_epochs, maker, kind, workers, picks=slice(None) if workers == "none" else slice(3, 8))


LOOPS = [
    numbered,
    kept_iterator,
    cycling,
    numbered_cycle,
    breaking,
    sliced,
    iterator_for_each_epoch,
    peeking,
    one_ahead,
    fetching_below_the_commit,
    dropping_the_first,
]


@pytest.mark.parametrize("maker", CLASSES)
@pytest.mark.parametrize("loop", LOOPS)
def test_any_loop_resumes(loop, maker):
    check(loop, maker)


def test_a_subclass_that_looks_ahead_resumes():
    check(by_epochs, LookingAhead)


def test_two_iterators_of_one_loader_resume():
    check(zipped)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [breaking, peeking])
def test_persistent_workers_resume_after_an_unfinished_epoch(loop):
    check(loop, "torch", "shuffle", "persistent", picks=slice(1, 5))


def test_the_dataset_stays_out_of_commits_and_done_batches_are_not_loaded():
    class Rows(list):
        loaded = 0

        def __getitem__(self, index):
            self.loaded += 1
            return super().__getitem__(index)

    def make():
        return {"loader": data.DataLoader(Rows(range(10**5)), shuffle=True)}

    values = make()
    loaders.follow(values)
    batches = iter(values["loader"])
    assert len(list(itertools.islice(batches, 50))) == 50
    assert len(pickle.dumps(loaders.take(values["loader"]))) < 10**5
    again = Slots().commit(values).restore(make())
    resumed = iter(again["loader"])
    assert next(resumed) == next(batches)
    assert again["loader"].dataset.loaded == 3


def made_early(values, commit):
    batches = iter(values["loader"])
    loaders.follow(values)
    next(batches)
    commit()


def through_cycle(values, commit):
    loaders.follow(values)
    batches = itertools.cycle(values["loader"])
    next(batches)
    commit()


def on_a_thread(values, commit):
    loaders.follow(values)
    batches = iter(values["loader"])
    thread = threading.Thread(target=next, args=[batches])
    thread.start()
    thread.join()
    commit()


def beside_a_range(values, commit):
    loaders.follow(values)
    for _ in range(2):
        for _ in zip(range(2), values["loader"], strict=False):
            commit()


def in_rounds(values, commit):
    loaders.follow(values)
    batches = endless(values["loader"])
    for _ in range(2):
        for _ in itertools.islice(batches, 2):
            commit()


def prefetching(values, commit):
    def prefetched(loader):
        batches = iter(loader)
        batch = next(batches)
        for ahead in batches:
            yield batch
            batch = ahead
        yield batch

    loaders.follow(values)
    for _ in prefetched(values["loader"]):
        commit()


def replaced(values, commit):
    loaders.follow_late("loader", values["loader"])
    commit()
    for _ in values["loader"]:
        commit()


def out_of_order(values, commit):
    values["loader"] = data.DataLoader(ROWS, num_workers=2, in_order=False)
    commit()


@pytest.mark.parametrize(
    ("loop", "advice"),
    [
        (made_early, r"call iter\(\) after"),
        (through_cycle, "while True: yield from loader"),
        (on_a_thread, "let num_workers load ahead"),
        (beside_a_range, "Break before commit"),
        (in_rounds, "while state.step < end"),
        (prefetching, "a batch ahead"),
        (replaced, "Make one loader before State"),
        (out_of_order, "in_order=False"),
    ],
)
def test_what_cannot_resume_is_refused_at_the_commit(loop, advice):
    values = build()
    with pytest.raises(StateError, match=advice):
        loop(values, lambda: Slots().commit(values))


def test_a_state_from_before_iterators_were_followed_loads():
    """Such a save holds torchdata's state, and a list of the loader's generators."""
    old = build("torchdata", "generator")["loader"]
    batches = iter(old)
    next(batches)
    new = build("torchdata", "generator")["loader"]
    loaders.load(new, old.state_dict(), [old.generator.get_state()] * 2, "loader")
    assert len(next(iter(new))) == 4
    assert [batch.tolist() for batch in new] == [batch.tolist() for batch in batches]
    assert [batch.tolist() for batch in new] == [batch.tolist() for batch in old]


def test_a_loader_that_an_old_save_holds_whole_gives_its_generator(capfd):
    old, new = (build("torch", "generator")["loader"] for _ in range(2))
    list(old)
    loaders.load_whole(new, pickle.loads(pickle.dumps(old)), "old_loader")
    assert [batch.tolist() for batch in new] == [batch.tolist() for batch in old]
    assert "how far old_loader had come" in capfd.readouterr().err
