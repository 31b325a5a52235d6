"""The ways to spread a model on real NCCL, with Inductor, CUDA graphs and mixed groups."""

import pytest
from support import parallel_cases

pytestmark = pytest.mark.gpu

BACKENDS = pytest.mark.parametrize(
    ("programs", "setup"), [(8, ""), (3, "parallel.mix_backends()")], ids=["nccl", "mixed"]
)


@BACKENDS
def test_results_and_compiled_graphs_are_those_of_stock_pytorch(start, programs, setup):
    parallel_cases.assert_stock_results(start, programs, setup)


@BACKENDS
def test_a_fault_is_delivered_in_each(run, programs, setup):
    parallel_cases.assert_faults_delivered(run, programs, setup)


def test_a_death_is_delivered_inside_a_pipeline_stage(run):
    parallel_cases.assert_death_delivered(run)
