"""The host runs ahead of a GPU, so a step may be queued before its gradients turn out garbage."""

import pytest
from test_own_checkpoints import ATTEMPT, outcomes

pytestmark = pytest.mark.gpu

UPDATES = {
    "adam": "optimizer.step()",
    "by hand": "[weight.data.sub_(weight.grad, alpha=0.01) for weight in model.parameters()]",
}


@pytest.mark.parametrize(
    ("update", "waits", "outcome"),
    [("adam", True, "written"), ("adam", False, "refused"), ("by hand", False, "refused")],
)
def test_weights_are_written_only_if_no_update_was_queued(run, update, waits, outcome):
    job = run(
        f"""
        init()
        layers = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.BatchNorm1d(40))
        model = DDP(layers.cuda())
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        try:
            for step in range(5):
                loss = model(torch.randn(8, 40, device=device)).square().sum()
                expected = layers[0].weight.tolist()
                if step == 4:
                    let_others_block()
                    rank == 1 and die()
                loss.backward()
                if {waits}:
                    loss.item()
                {UPDATES[update]}
                sync()
            time.sleep(60)
        except rankwatch.Fault:
            weights = model.state_dict()
            everything = {{"model": weights, "optimizer": optimizer.state_dict(), "loss": loss}}
            attempt("everything", through(lambda file: torch.save(everything, file)))
            attempt("on the host", saving({{name: weights[name].cpu() for name in weights}}))
            attempt("gradient", saving(layers[0].weight.grad))
            if {waits}:
                saved = torch.load(folder / "everything.npz")["model"]["module.0.weight"]
                assert saved.tolist() == expected
            note("ended")
        """,
        prelude=ATTEMPT,
        ranks=2,
    )
    expected = {"refused": [], outcome: ["everything", "on the host"]}
    expected["refused"].append("gradient")
    assert outcomes(job) == expected
    assert job.noted("ended") == [0]


def test_a_copy_that_was_queued_behind_a_cancelled_call_is_refused(run):
    job = run(
        """
        init()
        total = ones()
        mean = total / size
        let_others_block()
        rank == 1 and die()
        try:
            dist.all_reduce(total)
            mean = total / size
            sync()
            time.sleep(60)
        except rankwatch.Fault:
            attempt("tensor", saving(mean))
            attempt("array", lambda path: np.savez(path, mean.cpu().numpy()))
        """,
        prelude=ATTEMPT,
        ranks=2,
    )
    assert outcomes(job) == {"refused": ["tensor", "array"]}


def test_a_mismatch_that_nccl_completes_is_found_before_the_save(run):
    job = run(
        """
        init()
        path = folder / f"total{rank}"
        with handler():
            for step in range(2000):
                total = ones() * step
                is_wrong = (rank, step) == (1, 5)
                dist.all_reduce(total, dist.ReduceOp.MAX if is_wrong else dist.ReduceOp.SUM)
                torch.save(total, path)
        note("kept", total=torch.load(path).tolist())
        """,
        ranks=2,
    )
    assert job.incident["kind"] == "mismatch"
    assert [note["total"] in ([6] * 4, [8] * 4) for note in job.notes("kept")] == [True, True]
