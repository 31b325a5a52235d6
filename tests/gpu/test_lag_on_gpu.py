"""Commits in GPU memory that outlives the worker."""

import pytest
from fake_gpu import test_fake_lag as shared

pytestmark = pytest.mark.gpu


def test_a_kill_and_a_nan_lose_no_commit(run):
    shared.test_a_kill_and_a_nan_lose_no_commit_and_the_last_one_is_saved(run)


def test_a_damaged_gpu_slot_is_noticed(run):
    shared.test_a_damaged_gpu_slot_sends_all_ranks_back_to_the_hosts_commit_for_free(run)


def test_a_preemption_loses_nothing(start):
    shared.test_status_shows_the_lag_and_a_preemption_loses_nothing(start)


@pytest.mark.fills_gpu
def test_the_gpu_slots_give_way(run):
    shared.test_the_gpu_slots_give_way_once_the_host_has_their_commit(run)
