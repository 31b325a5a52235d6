"""A script's own saves after a fault: good tensors are written, and garbage costs no old file."""

import pytest
import torch

#: `attempt(name, write)` notes whether `write(path)` was refused, and what became of an old file.
ATTEMPT = """from kit import *
import copy, gzip, io, pickle
import numpy as np


def attempt(name, write, suffix=".npz"):
    path = folder / (name + suffix)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT), "wb") as old:
        old.write(b"old" * 100_000)
    try:
        write(path)
    except rankwatch.Fault as fault:
        is_kept = path.read_bytes() == b"old" * 100_000 and "allow_saving()" in str(fault)
        note("attempt", name=name, outcome="refused" if is_kept else "lost")
    else:
        note("attempt", name=name, outcome="stale" if b"oldold" in path.read_bytes() else "written")


def saving(contents):
    return lambda path: torch.save(contents, path)


def through(write, opener=open, mode="wb", **options):
    def by_handle(path):
        with opener(path, mode, **options) as file:
            write(file)

    return by_handle
"""


def outcomes(job):
    found = {}
    for note in job.notes("attempt"):
        found.setdefault(note["outcome"], []).append(note["name"])
    return found


@pytest.mark.core
def test_an_emergency_save_after_a_fault_in_backward_is_written(run):
    job = run(
        """
        def checkpoint():
            return {
                "model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step,
                "loss": loss, "count": torch.tensor(step), "rng": torch.get_rng_state(),
                "numpy": np.random.get_state(),
            }

        init()
        model = DDP(torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.BatchNorm1d(40)))
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        weight = model.module[0].weight
        try:
            for step in range(4):
                loss = model(torch.randn(8, 40)).square().sum()
                expected = copy.deepcopy(model.state_dict())
                if step == 3:
                    let_others_block()
                    rank == 1 and die()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        except rankwatch.Fault as fault:
            assert fault.tainted
            del expected["module.1.num_batches_tracked"]
            attempt("path", saving(checkpoint()))
            attempt("handle", through(lambda file: torch.save(checkpoint(), file)))
            attempt("pickle", through(lambda file: pickle.dump(checkpoint(), file)))
            attempt("numpy", lambda path: np.savez(path, weight=weight.detach().numpy()))
            attempt("copies", saving(copy.deepcopy(optimizer.state_dict())))
            attempt("module", saving(model.module))
            saved = torch.load(folder / "handle.npz", weights_only=False)["model"]
            note("same", same=all(saved[name].equal(expected[name]) for name in expected))
            attempt("gradient", saving(weight.grad))
            optimizer.step()
            attempt("stepped", saving(model.state_dict()))
        """,
        prelude=ATTEMPT,
        ranks=2,
    )
    if torch.__version__ < "2.9":  # It does not tell a call's memory, so nothing is proven.
        assert outcomes(job) == {
            "refused": ["path", "handle", "pickle", "numpy", "copies", "module"]
        }
        return
    assert outcomes(job) == {
        "written": ["path", "handle", "pickle", "numpy", "copies", "module"],
        "refused": ["gradient", "stepped"],
    }
    assert job.notes("same")[0]["same"]


def test_garbage_is_refused_wherever_it_has_gone_and_by_every_writer(run):
    job = run(
        """
        import safetensors.numpy

        def two_pickles(file):
            pickle.dump({"step": 3}, file)
            pickle.dump(spoilt, file)

        def caught(file):
            with contextlib.suppress(rankwatch.Fault):
                torch.save(spoilt, file)

        init()
        spoilt, good = ones(5000) * 2, torch.randn(5000)
        added, by_data, by_numpy, rebound = (torch.randn(5000) for _ in range(4))
        scripted = torch.jit.trace(lambda value: value + spoilt, good)
        let_others_block()
        rank == 1 and die()
        try:
            dist.all_reduce(spoilt)
        except rankwatch.Fault as error:
            fault = error
        added += spoilt
        by_data.data -= spoilt
        by_numpy.numpy()[:] = spoilt.numpy()
        rebound.data = spoilt / 2
        refused = {
            "itself": saving([good, spoilt]),
            "view": saving(spoilt[7:9]),
            "clone": saving(spoilt.clone()),
            "quotient": saving([good, spoilt / 2]),
            "sum": saving(spoilt.sum()),
            "sparse": saving(spoilt.to_sparse()),
            "added": saving(added),
            "data": saving(by_data),
            "by numpy": saving(by_numpy),
            "rebound": saving(rebound),
            "array": saving({"weight": spoilt.numpy()}),
            "handle": through(lambda file: torch.save(spoilt, file)),
            "pathlib": through(lambda file: torch.save(spoilt, file), Path.open, "w+b"),
            "unbuffered": through(lambda file: pickle.dump(spoilt, file), buffering=0),
            "pickler": through(lambda file: pickle.Pickler(file).dump(spoilt)),
            "second pickle": through(two_pickles),
            "gzip": through(lambda file: pickle.dump(spoilt, file), gzip.open),
            "numpy.save": through(lambda file: np.save(file, spoilt.numpy().copy())),
            "numpy.savez": lambda path: np.savez(path, weight=spoilt.numpy()),
            "numpy.savetxt": lambda path: np.savetxt(path, spoilt.numpy()),
            "safetensors": lambda path: safetensors.numpy.save_file({"x": spoilt.numpy()}, path),
            "jit": lambda path: torch.jit.save(scripted, path),
        }
        written = {
            "good": saving([good, good[3:], good.clone()]),
            "good array": through(lambda file: np.save(file, good.numpy())),
            "plain": through(lambda file: pickle.dump({"step": 3}, file)),
            "bytes": through(lambda file: file.write(b"new")),
            "descriptor": through(lambda file: os.write(file.fileno(), b"new")),
            "nothing": through(lambda file: None),
        }
        for name, write in (refused | written).items():
            attempt(name, write)
        note("expected", refused=list(refused), written=list(written))

        through(caught)(folder / "itself.npz")
        through(caught)(folder / "new")
        assert (folder / "itself.npz").stat().st_size and not (folder / "new").exists()
        reader, writer = os.pipe()
        with open(writer, "wb") as pipe:
            pickle.dump(spoilt[:2].clone(), pipe)
        assert pickle.loads(os.read(reader, 9999)).shape == (2,)
        assert pickle.loads(pickle.dumps(spoilt)).equal(spoilt)
        with open(folder / "allowed", "wb") as file:
            caught(file)
            fault.allow_saving()
            torch.save(spoilt, file)
        assert torch.load(folder / "allowed").equal(spoilt)
        note("ended")
        """,
        prelude=ATTEMPT,
        ranks=2,
    )
    (expected,) = job.notes("expected")
    assert outcomes(job) == {name: expected[name] for name in ("refused", "written")}
    assert job.noted("ended") == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pending", "outcome"),
    [
        ("dist.barrier()", "written"),
        ("dist.all_reduce(weight.grad, async_op=True); optimizer.step(); wait()", "refused"),
        ("poll(dist.all_reduce(ones(), async_op=True))", "refused"),
    ],
)
def test_nothing_is_proven_once_the_script_has_gone_on_without_a_wait(run, pending, outcome):
    job = run(
        f"""
        def poll(work):
            # The rank hears of the fault only when it leaves this block.
            try:
                raise KeyError
            except KeyError:
                while not work.is_completed():
                    time.sleep(0.01)
            wait()

        init()
        weight = torch.nn.Parameter(ones())
        weight.grad, optimizer = ones(), torch.optim.SGD([weight])
        wait = threading.Event().wait
        optimizer.step()
        let_others_block()
        rank == 1 and die()
        try:
            {pending}
        except rankwatch.Fault:
            attempt("weight", saving(weight.half() if {outcome == "written"} else weight))
        """,
        prelude=ATTEMPT,
        ranks=2,
    )
    assert outcomes(job) == {outcome: ["weight"]}


@pytest.mark.parametrize(
    "write",
    [
        pytest.param("torch.save(total, path)", marks=pytest.mark.slow),
        "through(lambda file: pickle.dump(total, file))(path)",
    ],
)
def test_a_mismatch_that_gloo_completes_is_found_before_the_save(run, write):
    job = run(
        f"""
        init()
        path = folder / f"total{{rank}}"
        with handler():
            for step in range(2000):
                total = ones() * step
                is_wrong = (rank, step) == (1, 5)
                dist.all_reduce(total, dist.ReduceOp.MAX if is_wrong else dist.ReduceOp.SUM)
                {write}
        total = {"torch.load(path)" if "torch" in write else "pickle.loads(path.read_bytes())"}
        note("kept", total=total.tolist())
        """,
        prelude=ATTEMPT,
        ranks=2,
    )
    assert job.incident["kind"] == "mismatch"
    # A rank may hear of the mismatch while it is still at the save before.
    assert [note["total"] in ([6] * 4, [8] * 4) for note in job.notes("kept")] == [True, True]


@pytest.mark.core
@pytest.mark.slow
def test_a_healthy_job_has_its_usual_files_and_graphs(run):
    job = run(
        """
        class Store:
            opener, dump = open, pickle.dump

        init()
        path = folder / "file"
        path.write_bytes(b"old")
        dist.all_reduce(ones())
        with Store().opener(path, "wb") as file:
            assert type(file.raw) is io.FileIO and path.read_bytes() == b""
            Store().dump([open, pickle.dump, pickle.Pickler], file)
        assert pickle.loads(path.read_bytes()) == [open, pickle.dump, pickle.Pickler]

        class Descent(torch.optim.Optimizer):
            def step(self):
                weight.sub_(1)

        def count(graph, _):
            graphs.append(graph)
            return graph

        weight, graphs = ones(), []
        optimizer = Descent([weight], {})
        step = torch.compile(lambda: optimizer.step(), backend=count, fullgraph=True)
        for _ in range(3):
            step()
        assert (len(graphs), weight.tolist()) == (1, [-2] * 4)
        """,
        prelude=ATTEMPT,
        ranks=1,
    )
    job.assert_healthy()
