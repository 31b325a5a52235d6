"""The rank whose gradient was bad before the reduction is named with no replay."""

import pytest

PRELUDE = "from replicas import *\ninit(connect=False)\n"
#: Each attempt has one NaN, in a later commit. A commit has two steps of two backward passes.
SCRIPT = """
    def run_on(keep, bad):
        model = {model}
        optimizer = adam(model)
        torch.manual_seed(rank)
        state = keep(model=model, optimizer=optimizer, step=0)
        while state.step < 2 * len(plan) + 2:
            for part in range(2):
                is_bad = rank in bad.get((state.step, part), ())
                is_local = part == 0 and isinstance(model, DDP) and state.step % 4 < 2
                with model.no_sync() if is_local else contextlib.nullcontext():
                    x = torch.randn(3, 4).to(device) * (torch.nan if is_bad else 1)
                    model(x).square().mean().backward()
            if bad.get((state.step, "skip")):
                optimizer.zero_grad()
            optimizer.step()
            optimizer.zero_grad()
            if bad.get((state.step, "spoil")):
                local(next(model.parameters())).fill_(torch.inf)
            state.step += 1
            if state.step % 2 == 0:
                state.commit()
        if isinstance(model, DDP):
            twin = copy.deepcopy(model.module)
            assert not any(one._post_accumulate_grad_hooks for one in twin.parameters())
        return weights(model)

    plan = {plan}
    found = run_on(rankwatch.State, plan[attempt] if attempt < len(plan) else {{}})
    note("done", is_exact=found == run_on(Unwatched, {{}}), attempt=attempt)
"""
#: What goes wrong, by step and backward pass, and who is to be named.
CASES = [
    ({(0, 0): [2]}, [2]),
    ({(2, 0): [1]}, [1]),
    ({(5, 1): [0, 2]}, [0, 2]),
    ({(6, 0): [0, 1, 2]}, []),
    # A gradient that the script has thrown away is no cause of what comes later.
    ({(8, 1): [1], (8, "skip"): True, (9, "spoil"): True}, []),
]
MODELS = [
    pytest.param("DDP(network())", marks=pytest.mark.core),
    pytest.param("sharded(network(), 3)", marks=pytest.mark.slow),
    pytest.param("DDP(network(), gradient_as_bucket_view=True)", marks=pytest.mark.slow),
    pytest.param("DDP(torch.compile(network(), backend='aot_eager'))", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("model", MODELS)
def test_the_first_incident_names_the_rank(run, model):
    cases = CASES if model == "DDP(network())" else CASES[: 1 if "compile" in model else 2]
    script = SCRIPT.format(model=model, plan=[bad for bad, _ in cases])
    job = run(script, "--restarts=9", prelude=PRELUDE)
    found = [(incident["kind"], incident["culprits"]) for incident in job.incidents]
    assert found == [("non_finite", culprits) for _, culprits in cases]
    assert job.said("it began on rank 2, in a gradient before its reduction")
    assert job.statuses == [0] * 3
    results = [note["is_exact"] for note in job.notes("done") if note["attempt"] == len(cases)]
    assert results == [True] * 3
