"""The hooks know everything through which the installed torch communicates."""

import subprocess
from pathlib import Path

import pytest
import torch
from rankwatch import _native

pytestmark = pytest.mark.core


def test_every_nccl_function_that_torch_imports_is_tapped_or_listed_as_harmless():
    libraries = (Path(torch.__file__).parent / "lib").glob("*.so")
    listing = subprocess.check_output(
        ["nm", "--dynamic", "--undefined-only", *libraries], text=True
    )
    imported = {
        word.split("@")[0] for word in listing.split() if word.startswith(("nccl", "pnccl"))
    }
    if not torch.distributed.is_nccl_available():
        pytest.skip("this torch has no NCCL")
    assert "ncclAllReduce" in imported
    assert imported - set(_native.known_nccl()) == set()


def test_gloos_event_loop_is_found_and_can_be_woken(run):
    job = run(
        """
        init()
        for file in Path("/proc/self/fdinfo").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "data: ffffffffffffffff" in file.read_text():
                    note("bell")
        """,
        ranks=2,
    )
    assert job.noted("bell") == [0, 1]


def test_every_gloo_collective_is_recorded_with_its_line(run):
    calls = {
        "all_gather": "dist.all_gather_into_tensor(ones(8), ones())",
        "reduce_scatter": "dist.reduce_scatter_tensor(ones(), ones(8))",
        "all_to_all": "dist.all_to_all_single(ones(), ones())",
        "gather": "dist.gather(ones(), [ones(), ones()] if rank else None, 1)",
        "scatter": "dist.scatter(ones(), [ones(), ones()] if rank else None, 1)",
        "all_reduce": "dist.all_reduce(ones(3, dtype=torch.bfloat16), dist.ReduceOp.MIN)",
    }
    job = run("\n".join(["init()", *calls.values(), "rank and die()"]), ranks=2)
    assert [(call["call"], call["signature"]) for call in job.cohort(1)["calls"]] == [
        ("all_gather #2", "all_gather(8 x float32)"),
        ("reduce_scatter #3", "reduce_scatter(8 x float32, sum)"),
        ("all_to_all #4", "all_to_all(4 x float32)"),
        ("gather #5", "gather(4 x float32, root 1)"),
        ("scatter #6", "scatter(4 x float32, root 1)"),
        ("all_reduce #7", "all_reduce(3 x bfloat16, min)"),
    ]
    assert job.own_line(1) == job.line("bfloat16")
