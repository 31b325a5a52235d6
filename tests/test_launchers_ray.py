"""Ray Train, whose workers have formed their group before the training function starts."""

import sys
import tempfile
from importlib.util import find_spec

import pytest
from support.hosts import cluster
from support.jobs import TIMEOUT

pytestmark = pytest.mark.slow

SCRIPT = """
import os, ray, ray.train.torch
from torch import save

def train():
    import kit, rankwatch, torch

    rankwatch.install()
    attempt = sum(1 for _ in kit.folder.glob("failed*"))
    total = torch.ones(2)
    try:
        for step in range(5):
            if (kit.rank, step) == (1, 3) and attempt < 2:
                (kit.folder / f"failed{attempt}").touch()
                kit.wait_for(f"stepped {attempt}", [0])
                kit.time.sleep(0.5)
                kit.die() if attempt == 0 else 1 / 0  # fails
            if step == 3:
                kit.note(f"stepped {attempt}")
            torch.distributed.all_reduce(total)
    except rankwatch.Fault as fault:
        kit.note("fault", kind=fault.kind)
        try:
            save(total, kit.folder / "garbage")
        finally:
            kit.note("handled")
    kit.note("done")

# Even with no dashboard, this server would ask clouds for their metadata.
ray._private.node.Node.start_api_server = lambda *_, **__: None
ray.init(
    "local", num_cpus=2, include_dashboard=False, object_store_memory=80 << 20,
    _temp_dir=os.environ["RAY_TMPDIR"],
)
failures = ray.train.FailureConfig(max_failures=2)
ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=os.getcwd(), failure_config=failures),
).fit()
ray.shutdown()
"""


def test_a_killed_rank_and_an_exception_are_reported_and_a_clean_end_is_not(start, tmp_path):
    if not find_spec("ray"):
        pytest.skip("Ray is not installed: see requirements-full.txt")
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as short, cluster(tmp_path) as hosts:
        env = {
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback.
            "RANKWATCH_REPORT_DIR": str(tmp_path / "job0/rankwatch-reports"),
        }
        job = start(
            SCRIPT, launcher=[*hosts.on("head"), sys.executable], prelude="", env=env, ranks=2
        )
        job.processes[0].wait(timeout=8 * TIMEOUT)
        job.finish()
    assert (job.statuses, job.noted("done")) == ([0], [0, 1])
    died, raised = sorted(job.incidents, key=lambda incident: incident["time"])
    assert [(incident["kind"], incident["culprits"]) for incident in (died, raised)] == [
        ("died", [1]),
        ("exception", [1]),
    ]
    assert "SIGKILL" in died["summary"]
    assert raised["cohorts"][0]["stack"][-1]["line"] == job.line("# fails")
    assert [note["kind"] for note in job.notes("fault")] == ["died", "exception"]
    assert job.noted("handled") == [0, 0]
    assert not (job.folder / "garbage").exists()
    assert "rankwatch: warning" not in job.stderr
