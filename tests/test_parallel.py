"""FSDP2, tensor and pipeline parallelism, functional collectives and `torch.compile`, on Gloo."""

import pytest
from support import parallel_cases

pytestmark = pytest.mark.slow


def test_results_and_compiled_graphs_are_those_of_stock_pytorch(start):
    parallel_cases.assert_stock_results(start, programs=6)


def test_a_fault_is_delivered_in_each(run):
    parallel_cases.assert_faults_delivered(run, programs=6)


def test_a_death_is_delivered_inside_a_pipeline_stage(run):
    parallel_cases.assert_death_delivered(run)


def test_a_fault_that_interrupts_the_compiler_is_still_a_fault(run):
    job = run(
        """
        def slow_compiler(graph, inputs):
            note("compiling")
            time.sleep(600)

        init()
        if rank == 1:
            wait_for("compiling", [0])
            die()
        with handler():
            dist.all_reduce(ones(), async_op=True)
            torch.compile(lambda x: x + 1, backend=slow_compiler)(ones())
        """,
        ranks=2,
    )
    job.assert_fault("died", [1])
