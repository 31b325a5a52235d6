"""Scripts that know nothing of rankwatch, under their frameworks' own launchers."""

import pytest
from support.trainers import Trainings, faults, restarting, watching


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "culprit", "mishap", "kind"),
    [
        ("trainer", 1, "late raise", "exception"),
        ("accelerate", 0, "late kill", "died"),
        ("lightning", 1, "late raise", "exception"),
        ("deepspeed", 1, "late raise", "exception"),
    ],
)
def test_a_fault_reaches_the_other_rank(start, tmp_path, framework, culprit, mishap, kind):
    jobs = Trainings(start, tmp_path, framework, mishaps=[["train", 1, culprit, mishap]])
    job = jobs.run(launcher=watching(framework))
    job.assert_fault(kind, [culprit])
    assert job.statuses != [0]
    assert str(job.script) in [frame["file"] for frame in job.cohort(1 - culprit)["stack"]]
    if kind == "exception":
        assert "ValueError: a bad batch" in job.incident["summary"]
        assert job.own_line(culprit) == job.line('recipe.reach("train"')
    assert job.said("warning") == []


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["accelerate", "deepspeed"])
def test_a_restart_inside_the_launcher_gives_the_stock_result(start, tmp_path, framework):
    jobs = Trainings(start, tmp_path, framework, mishaps=[["train", 1, 1, "kill"]])
    job = jobs.run(launcher=restarting(framework))
    assert (job.statuses, faults(job)) == ([0], [("died", [1])])
    assert job.said("warning") == job.said("the script runs again from the top") != []
    assert job.results == jobs.undisturbed().results


def test_a_rank_outlives_a_request_for_its_stack_after_lightning_has_reset_the_signals(run):
    body = """
        from rankwatch._native import DUMP_SIGNAL

        signal.signal(DUMP_SIGNAL, signal.getsignal(DUMP_SIGNAL))
        signal.raise_signal(DUMP_SIGNAL)
    """
    run(body, prelude="import signal\n", ranks=1).assert_healthy()
