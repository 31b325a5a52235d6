"""A job that is hit by faults ends with the weights of one that rankwatch never saw."""

import itertools
import types

from . import training
from .jobs import eventually
from .slots import on_ranks

_HEAD = """
import random
import training

attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
state = None


def throw(*_):
    raise RuntimeError(f"planned for attempt {attempt}")


def main(how, workers, last_step, reached):
    global state
    reached("init")
    init(connect=False)
    values = training.make(how, device) | training.make_loader(workers)
    reached("state")
    state = rankwatch.State(**values)
    note("resumed", attempt=attempt, step=state.step)

    def commit():
        note("finished", attempt=attempt, step=state.step)
        reached("commit")
        state.commit()
        reached("committed")

    training.run(state, last_step(state.step), commit, lambda: reached("backward"))
    note("weights", step=state.step, value=training.fingerprint(state.model))
    dist.destroy_process_group()
"""

_PLANNED = """
def tear():
    def copy_half(targets, sources):
        copy(targets[::2], sources[::2])
        die()

    copy, torch._foreach_copy_ = torch._foreach_copy_, copy_half


def reached(place):
    for fault, ranks, where, step in {plan}[attempt : attempt + 1]:
        if rank in ranks and (place, state and state.step) == (where, step):
            dict(kill=die, throw=throw, tear=tear, poison=poison)[fault]()


main({how!r}, {workers}, lambda _: {steps}, reached)
"""

_RANDOM = """
chance = random.Random(attempt)
victim, fault = chance.randrange(size), chance.choice(["signal", "exception"])
# Each fifth falls into the restart itself.
begins = chance.choice(["init", "state"]) if attempt % 5 == 4 else "committed"
delay, is_armed, has_rung = chance.random() * 0.15, False, False


def ring(*_):
    global has_rung
    has_rung = True
    throw()


def reached(place):
    global is_armed
    if has_rung:  # It met code that discards exceptions.
        throw()
    if (rank, place, is_armed) == (victim, begins, False) and attempt < {faults}:
        is_armed = True
        # The kernel's timer waits for no lock, and with no handler it kills.
        signal.signal(signal.SIGALRM, ring if fault == "exception" else signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, delay)


main({how!r}, 0, lambda step: step + 5 if attempt == {faults} else 10**6, reached)
"""


def prove(start, how, ranks, backend="gloo", workers=0):
    last, everyone = ranks - 1, list(range(ranks))
    # An epoch has 4 steps. Each row is a fault, whom it hits, where, and at which `state.step`.
    plan = [
        ("kill", [1], "backward", 1),
        ("throw", [last], "backward", 4),
        ("kill", [0], "backward", 4),
        ("tear", [last], "commit", 7),
        ("kill", [1], "state", None),
        ("tear", [0], "commit", 8),
        ("kill", [0], "committed", 10),
        ("throw", everyone, "commit", 12),
    ]
    if backend == "nccl":
        plan += [("poison", [1], "commit", 14), ("poison", everyone, "backward", 16)]
    script = _PLANNED.format(plan=plan, how=how, workers=workers, steps=plan[-1][3] + 3)
    job = start(_HEAD + script, f"--restarts={len(plan)}", ranks=ranks)
    _check(job, len(plan), how, backend, workers)
    kinds = {"kill": "died", "tear": "died", "throw": "exception", "poison": "cuda_error"}
    incidents = sorted(job.incidents, key=lambda incident: incident["time"])
    assert [incident["kind"] for incident in incidents] == [kinds[fault[0]] for fault in plan]
    assert all(set(a["culprits"]) <= set(b[1]) for a, b in zip(incidents, plan, strict=True))


def soak(start, how, ranks, faults, *options, backend="gloo"):
    script = _RANDOM.format(how=how, faults=faults)
    job = start(_HEAD + script, f"--restarts={faults}", *options, ranks=ranks)
    _check(job, faults, how, backend)
    assert len(job.incidents) == faults
    return job


def _check(job, faults, how, backend, workers=0):
    def has_passed(attempt):
        begun = [note["attempt"] for note in job.notes("resumed")]
        return max(begun, default=-1) >= attempt or None not in job.statuses

    for attempt in range(faults + 1):
        eventually(lambda: has_passed(attempt), f"attempt {attempt}")  # noqa: B023
    assert job.finish().statuses == [0] * len(job.processes)

    resumed = sorted({(note["attempt"], note["step"]) for note in job.notes("resumed")})
    assert len(dict(resumed)) == len(resumed), "all ranks resume from the same commit"
    assert resumed[-1][0] == faults
    for (before, _), (after, step) in itertools.pairwise(resumed):
        finished = [note["step"] for note in job.notes("finished") if note["attempt"] == before]
        assert step >= max(finished, default=0) - 1, f"attempt {after} redoes too much"

    def undisturbed(_):
        device = "cuda" if backend == "nccl" else "cpu"
        values = training.make(how, device) | training.make_loader(workers)
        state = types.SimpleNamespace(**values)
        training.run(state, weights[0]["step"], lambda: None, lambda: None)
        return training.fingerprint(state.model)

    weights = sorted(job.notes("weights"), key=lambda note: note["rank"])
    assert [note["value"] for note in weights] == on_ranks(job.ranks, undisturbed, backend)
