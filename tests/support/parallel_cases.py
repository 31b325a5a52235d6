"""Tests of the programs in `parallel`. The same ones run on Gloo and on NCCL."""

from collections import Counter


def assert_stock_results(start, programs, setup=""):
    body = f"import parallel\n{setup}\nparallel.run_healthy()"
    watched, stock = start(body, ranks=4), start(body, ranks=4, launcher="python")
    watched.finish().assert_healthy()
    stock.finish().assert_healthy()
    compiled = [
        sorted((note["name"], note["rank"], note["counts"]) for note in job.notes("compiled"))
        for job in (watched, stock)
    ]
    ours, theirs = (
        Counter(name for note in job.notes("frames") for name in note["names"])
        for job in (watched, stock)
    )
    assert compiled[0] == compiled[1] != [], f"only ours: {ours - theirs}, stock: {theirs - ours}"
    pairs = zip(watched.results, stock.results, strict=True)
    assert [ours[:2] for ours, theirs in pairs if ours != theirs] == []
    assert len(watched.results) == 4 * programs


def assert_faults_delivered(run, programs, setup=""):
    job = run(f"import parallel\n{setup}\nparallel.run_with_a_fault_in_each()", ranks=4)
    assert job.notes("error") == []
    assert job.noted("fault") == job.noted("handled") == sorted([0, 1, 2, 3] * programs)
    assert [(incident["kind"], incident["culprits"]) for incident in job.incidents] == [
        ("declared", [1])
    ] * programs


def assert_death_delivered(run):
    job = run("import parallel\nparallel.run_until_a_rank_dies()", ranks=4)
    job.assert_fault("died", [1])
    assert job.statuses == [1, -9, 1, 1]
