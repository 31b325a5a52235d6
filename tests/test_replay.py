"""What comes of replaying a failed step: verdicts, skips, and where a NaN began."""

import copy
import json

import pytest
import torch
from rankwatch._state.adapters import loaders
from rankwatch._state.adapters.nans import NanSearch
from support.slots import Slots, assert_same, forked
from torch.utils import checkpoint, data
from torchdata.stateful_dataloader import StatefulDataLoader

POISONED = "from poisoned import *\n"


def course(job):
    return [(found["commit"], found["outcome"], found["replay"]) for found in job.incidents]


def left_out(job, rank):
    lines = job.said(f"rank {rank} leaves out ")
    return sorted({line.partition("leaves out ")[2] for line in lines})


def assert_like_the_twin(job):
    assert set(job.statuses) == {0}
    results = job.notes("done")
    assert len(results) == job.ranks
    assert all(result["found"] == result["expected"] for result in results)


def test_steps_that_recur_are_left_out_on_all_ranks(run):
    """A NaN in the second step after a commit, a kill, and a sample of an epoch's last step."""
    job = run(
        """
        def kill_once(step):
            dist.barrier()
            if step == 4 and rank == 0 and not (folder / "killed").exists():
                (folder / "killed").touch()
                die()

        init()
        without = [(0, 6), (0, 7), (1, 10)]
        bad = {113: "nan", 1021: "load"}
        compare(bad, without, kill_once, batches=11, accumulate=2, every=2)
        """,
        *["--restarts=5", "--max-skips=2"],
        prelude=POISONED,
        ranks=2,
    )
    assert_like_the_twin(job)
    assert left_out(job, 1) == [
        "batch 10 of epoch 1 of loader (samples 1120, 1121)",
        "batch 6 of epoch 0 of loader (samples 112, 113)",
        "batch 7 of epoch 0 of loader (samples 114, 115)",
    ]
    assert course(job)[:3] == [*[(1, "restarting", "recurred")] * 2, (2, "restarting", "passed")]
    # DDP's calls for its buckets may set the first occurrence apart until the third.
    assert set(course(job)[3:]) == {(5, "restarting", "recurred")}
    first, second = job.incidents[:2]
    assert first["culprits"] == second["culprits"] == [1]
    assert "it began on rank 1, in the input of model (Dist" in second["summary"]
    assert "(samples 112, 113)" in second["details"][1]


@pytest.mark.slow
def test_the_third_occurrence_leaves_a_save_from_which_a_new_job_can_skip(run, tmp_path):
    script = 'init(); compare({106: "overflow", 1104: "raise"}, [(0, 3), (1, 2)], batches=6)'
    options = ["--restarts=9", f"--state-dir={tmp_path / 'state'}"]
    first = run(script, *options, prelude=POISONED, ranks=2)
    assert course(first) == [*[(3, "restarting", "recurred")] * 2, (3, "ended", "recurred")]
    assert "rank 1, in the input of model.module.head (Linear)" in first.incidents[2]["summary"]

    second = run(script, *options, "--max-skips=1", prelude=POISONED, ranks=2)
    assert [commit for commit, *_ in course(second)] == [3, 3, 7, 7, 7]
    assert second.said("cannot be left out: --max-skips 1 is used up")

    third = run(script, *options, "--max-skips=2", prelude=POISONED, ranks=2)
    assert_like_the_twin(third)
    assert left_out(third, 0) == ["batch 2 of epoch 1 of loader (samples 1004, 1005)"]


@pytest.mark.slow
def test_the_restart_count_rises_past_a_free_restart_into_torchruns_next_attempt(run):
    job = run(
        """
        note("counts", counts=[attempt, int(os.environ["TORCHELASTIC_MAX_RESTARTS"])])
        init()
        compare({4: "raise"}, [(0, 2)], lambda n: n == 4 and attempt == 2 and die(), batches=4)
        """,
        *["--restarts=1", "--max-skips=1", "--max-restarts=1", "--state-dir=state"],
        prelude=POISONED,
        launcher="run",
        ranks=1,
    )
    assert_like_the_twin(job)
    assert [note["counts"] for note in job.notes("counts")] == [[0, 3], [1, 3], [2, 4], [3, 4]]


@pytest.mark.slow
def test_a_commit_within_a_step_limits_what_can_be_left_out(run):
    job = run(
        """
        model = Model({6: "raise", 14: "nan"})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = data.DataLoader(Samples(model.bad), batch_sampler=Batches(12))
        state = rankwatch.State(model=model, optimizer=optimizer, loader=loader)
        for number, batch in enumerate(loader, 1):
            model(**batch)["loss"].backward()
            if number % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            state.commit()
        """,
        *["--restarts=9", "--max-skips=9"],
        prelude=POISONED,
        ranks=1,
    )
    assert left_out(job, 0) == ["batch 3 of epoch 0 of loader (samples 6, 7)"]
    assert course(job)[-1] == (7, "ended", "recurred")
    assert job.said("cannot be left out: the last commit was made within the step")


@pytest.mark.slow
def test_without_a_loader_nothing_is_skipped_and_the_job_says_so(run):
    job = run(
        "count(9, lambda step: 1 / (step != 4))",
        *["--restarts=9", "--max-skips=3"],
        prelude="from counting import *\n",
        ranks=1,
    )
    assert [outcome for _, outcome, _ in course(job)] == ["restarting", "restarting", "ended"]
    assert job.said("--max-skips has no effect: the State has no loader to advance")
    assert job.said("cannot be left out: the State has no loader to advance")


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_the_callbacks_leave_steps_out(run, framework):
    """One in mid-epoch, and an epoch's last."""
    module = {"trainer": "huggingface", "lightning": "lightning"}[framework]
    job = run(
        f"""
        import rankwatch.{module}

        bad, without = {{4: "load", 1012: "nan"}}, [(0, 2), (0, 3), (1, 6)]
        found = with_{framework}(bad, (), [rankwatch.{module}.Callback()], 7, 2)
        note("done", found=found, expected=with_{framework}({{}}, without, [], 7, 2))
        """,
        *["--restarts=2", "--max-skips=2"],
        prelude=POISONED,
        ranks=1,
    )
    assert_like_the_twin(job)
    assert [replay for *_, replay in course(job)] == ["recurred"] * 4
    assert left_out(job, 0)[2] == "batch 6 of epoch 1 of the training data (samples 1012, 1013)"


class Root(torch.nn.Module):
    """Its gradient at zero is infinite."""

    def forward(self, numbers, mask):
        return numbers.relu().sqrt() * mask.exp()


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.root = torch.nn.Linear(1, 1, bias=False), Root()
        torch.nn.init.constant_(self.scale.weight, 1e10)

    def forward(self, numbers):
        def both(numbers):
            return self.root(self.scale(numbers), torch.tensor([0, -torch.inf]))

        return checkpoint.checkpoint(both, numbers, use_reentrant=False)


@pytest.mark.parametrize(
    ("number", "factor", "place"),
    [
        (1.0, 1.0, None),
        (torch.nan, 1.0, "in the input of model (Layers)"),
        (1e30, torch.nan, "in the output of model.scale (Linear)"),
        (1.0, torch.nan, "in the gradient of the output of model.root (Root)"),
        (1e-30, 1e30, "in the gradient of the output of model.scale (Linear)"),
    ],
)
@forked
def test_the_first_bad_tensor_is_named_and_a_copy_of_the_model_is_not_watched(
    number, factor, place
):
    model, found = Layers(), []
    search = NanSearch({"model": model}, lambda _, place: found.append(place))
    twin = copy.deepcopy(model)
    (twin(torch.tensor([number])).sum() * factor).backward()
    assert found == []
    (model(torch.tensor([number])).sum() * factor).backward()
    search.close()
    assert found == ([place] if place else [])
    assert_same(model.scale.weight.grad, twin.scale.weight.grad)
    assert not model._forward_hooks


class Noisy(data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.rand(()).item()


class NoisyStream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (row + torch.rand(()).item() for row in self.rows)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("maker", [data.DataLoader, StatefulDataLoader])
@pytest.mark.parametrize(("kind", "workers"), [(Noisy, 0), (Noisy, 2), (NoisyStream, 0)])
def test_a_loader_with_gaps_resumes_like_one_whose_data_never_had_them(maker, kind, workers):
    def begin(rows, slots=None):
        torch.manual_seed(0)
        values = {"loader": maker(kind(rows), batch_size=None, num_workers=workers)}
        (ledger,) = loaders.follow(values).ledgers
        return (slots.restore(values) if slots else values), ledger

    def take(values, count):
        batches = iter(values["loader"])
        taken = [(next(batches), torch.rand(()).item()) for _ in range(count)]
        return taken, Slots(values).commit(values)

    expected, _ = take(begin([0, 1, 4, 5, 7])[0], 5)
    found, slots = take(begin(range(9))[0], 2)
    for count in (1, 2):
        values, ledger = begin(range(9), slots)
        if count == 1:
            ledger.leave_out(json.dumps([("loader", 0, position) for position in (2, 3, 6, 8)]))
        taken, slots = take(values, count)
        found += taken
    assert found == expected
    values, _ = begin(range(9), slots)
    assert [len(list(values["loader"])) for _ in range(2)] == [0, 9]
