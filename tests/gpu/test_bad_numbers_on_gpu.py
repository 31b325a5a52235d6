"""The digests and the norms that a GPU makes, and the replays that follow from them."""

import pytest
import test_diverged
import test_first_nan
import test_stragglers

pytestmark = pytest.mark.gpu


def test_each_flip_is_pinned_on_its_rank_and_undone(run):
    test_diverged.test_each_flip_is_pinned_on_its_rank_and_undone(run)


def test_healthy_models_raise_no_alarm(run):
    run(
        f"healthy({test_diverged.COMMITS})", prelude=test_diverged.PRELUDE, ranks=4
    ).assert_healthy()


@pytest.mark.parametrize("model", ["DDP(network())", "sharded(network(), 3)"])
def test_the_first_incident_names_the_rank_of_a_nan(run, model):
    test_first_nan.test_the_first_incident_names_the_rank(run, model)


def test_a_rank_with_a_slow_backward_pass_is_named(start):
    test_stragglers.test_a_slow_backward_pass_reaches_the_log_and_the_history(start)
