"""One job with many faults at random moments, and a new default group after each."""

SCRIPT = """
    import random

    shared, own = random.Random(7), random.Random(rank)
    for turn in range({turns}):
        culprit, last_step, pause = shared.randrange(size), shared.randrange(12), shared.random()
        init(connect=False)
        try:
            model, pair = DDP(torch.nn.Linear(8, 8).to(device)), dist.new_group([0, 1])
            for step in range(10**6):
                if (rank, step) == (culprit, last_step):
                    time.sleep(pause**4 / 20)
                    rankwatch.notify("turn %d" % turn)
                time.sleep(own.random() / 1000)
                model(ones(8)).sum().backward()
                work = dist.all_reduce(x := ones(1000), async_op=True)
                if rank < 2:
                    dist.all_reduce(ones(), group=pair)
                work.wait()
                if x.sum().item() != 1000 * size:
                    note("garbage")
        except rankwatch.Fault as fault:
            note("fault", turn=turn, right=fault.culprits == [culprit], tainted=fault.tainted)
            time.sleep(own.random() / 20)
            dist.destroy_process_group()
    init()
    dist.destroy_process_group()
"""


def soak(run, turns):
    job = run(SCRIPT.format(turns=turns))
    assert (job.statuses, job.noted("garbage")) == ([0, 0, 0], [])
    heard = sorted((note["turn"], note["rank"], note["right"]) for note in job.notes("fault"))
    assert heard == [(turn, rank, True) for turn in range(turns) for rank in range(3)]
    assert sorted(incident["error"] for incident in job.incidents) == sorted(
        f"turn {turn}" for turn in range(turns)
    )
    assert len(job.said("declared: ")) == turns
