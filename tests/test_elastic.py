"""Jobs that go on with other hosts, under `rankwatch run` with torchrun's elastic rendezvous."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from support.elastic_jobs import TRAINING, ElasticJob, serve_a_store, serve_etcd
from support.hosts import Hosts
from support.jobs import RANKWATCH, TIMEOUT, environment_for
from support.saved import saved_step

pytestmark = pytest.mark.slow

WARM = "has its imports done"


@pytest.fixture
def network(tmp_path):
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("a network of hosts needs root, iproute2 and nftables")
    network = Hosts(tmp_path)
    yield network
    network.close()


@pytest.fixture
def launch(network, tmp_path):
    jobs = []

    def launch(*options, **more):
        folder = tmp_path / f"job{len(jobs)}"
        jobs.append(ElasticJob(folder, network, "--unreachable=2s", *options, **more))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.close()


def test_spares_replace_a_lost_host_and_one_that_is_cut_off(network, launch):
    network.build(5)
    serve_a_store(network, "node0")
    job = launch("--restarts=2", "--state-dir=state", "--nnodes=2", "--rdzv-endpoint=node0")
    job.add("node3", "node4")
    assert job.trains(0) == ["node3", "node4"]
    job.add("node1", "node2")
    job.says(WARM, times=2)

    network.power_off("node3")
    assert job.trains(1) == ["node1", "node4"]
    # Both sides reach the rendezvous and the last spare, and only one may have them.
    pair = "{{ {node1}, {node4} }}".format(**network.addresses)
    network.drop(f"ip saddr {pair} ip daddr {pair}")
    hosts = job.trains(2)
    assert hosts in (["node1", "node2"], ["node2", "node4"])
    (loser,) = {"node1", "node4"} - set(hosts)
    assert job.status(loser) == 1 and job.said("gone on without this host")
    network.drop()

    job.stop()
    assert [job.status(host) for host in hosts] == [0, 0]
    assert [note["is_exact"] for note in job.notes("done")] == [True, True]
    assert job.redone(1) <= 2 and job.redone(2) <= 2 and len(job.notes("resumed")) == 6
    assert len(job.said("restart 1 of 2, from the last commit: node3 has left, node1 joins")) == 2
    assert job.said("warning") == job.said("RANKWATCH_TOKEN is not set")[:1] != []
    keepers = {(note["host"], note["keeper"]) for note in job.notes("started")}
    assert len(keepers) == 4


def test_a_job_shrinks_grows_and_saves_when_it_loses_the_rendezvous(network, launch):
    network.build(3)
    options = ["--restarts=3", "--state-dir=state", "--nnodes=1:2", "--rdzv-endpoint=node0"]
    job = launch(*options, env={"RANKWATCH_TOKEN": "swordfish-0123"})
    job.add("node0", "node1")
    job.trains(0)
    os.kill(job.of_attempt("started", 0)[1]["keeper"], signal.SIGKILL)
    assert job.trains(1) == ["node0", "node1"]
    network.power_off("node1")
    assert job.trains(2) == ["node0"]
    job.add("node2")
    assert job.trains(3) == ["node0", "node2"]
    assert [job.redone(attempt) <= 2 for attempt in (1, 2)] == [True, True] and job.redone(3) == 0
    shrunk, grown = job.of_attempt("resumed", 2)[0], job.of_attempt("resumed", 3)[1]
    assert grown["ranks"] == shrunk["step"] + grown["step"]
    assert job.said("restart 2 of 3") and not job.said("restart 3") and not job.said("TOKEN")
    assert len(job.said("the job grows, from the last commit: node2 joins")) == 2

    network.power_off("node0")
    assert job.status("node2") == 1 and job.said("store does not answer")
    assert saved_step(job.folder / "state") >= job.of_attempt("step", 3)[-1]["step"] - 2


def test_an_unhealthy_host_hands_over_and_a_second_loss_ends_in_a_save(network, launch):
    network.build(3)
    check = "--host-check=sh -c 'test $(hostname) != node0'"
    options = ["--restarts=3", "--state-dir=state", "--nnodes=2", "--rdzv-endpoint=node0", check]
    job = launch(*options, "--rdzv-conf=keep_alive_interval=2")
    job.add("node0", "node1")
    job.trains(0)
    job.add("node2")
    job.says(WARM)
    os.kill(job.pid("worker", 0), signal.SIGKILL)
    assert job.trains(1) == ["node2", "node1"] and job.redone(1) <= 1
    job.says("this host serves the rendezvous")

    # The third grouping loses a host before it has made a commit, and no spare is left.
    (job.folder / "pause-2").touch()
    os.kill(job.of_attempt("started", 1)[1]["keeper"], signal.SIGKILL)
    job.until(lambda: len(job.of_attempt("started", 2)) == 2, "the third grouping")
    network.power_off("node1")
    assert job.status("node2") == job.status("node0") == 1
    assert job.said("this host is unhealthy") and job.said("too few spares wait")
    assert saved_step(job.folder / "state") >= job.of_attempt("step", 1)[-1]["step"] - 2


def test_with_etcd_rank_0s_host_is_replaced(network, launch):
    network.build(4)
    serve_etcd(network, "node0")
    job = launch("--restarts=1", "--nnodes=2", "--rdzv-backend=etcd-v2", "--rdzv-endpoint=node0")
    job.add("node1", "node2")
    lost, survivor = job.trains(0)
    job.add("node3")
    job.says(WARM)
    network.power_off(lost)
    assert job.trains(1) == ["node3", survivor] and job.redone(1) <= 2
    job.stop()
    assert [job.status(host) for host in (survivor, "node3")] == [0, 0]
    assert [note["is_exact"] for note in job.notes("done")] == [True, True]


def test_a_state_that_is_gone_from_both_its_hosts_comes_from_the_save(network, launch):
    network.build(4)
    options = ["--restarts=1", "--state-dir=state", "--save-every=1s", "--nnodes=1:4"]
    job = launch(*options, "--rdzv-endpoint=node0", "--rdzv-conf=last_call_timeout=90")
    job.add("node0", "node1", "node2", "node3")
    assert job.trains(0) == ["node0", "node1", "node2", "node3"]
    job.until((job.folder / "state/latest").exists, "a save")
    # Each is the other's holder.
    network.power_off("node1", "node3")
    assert job.trains(1) == ["node0", "node2"]
    assert len(job.said("so the job goes back to its last save")) == 1
    (step,) = {note["step"] for note in job.of_attempt("resumed", 1)}
    assert step > 0 and {note["ranks"] for note in job.of_attempt("resumed", 1)} == {4 * step}
    job.stop()
    assert [job.status(host) for host in ("node0", "node2")] == [0, 0]


def test_a_script_with_no_state_starts_over_and_a_host_that_was_cut_off_returns(network, launch):
    network.build(4)
    serve_a_store(network, "node0")
    stateless = "types.SimpleNamespace(commit=lambda: None, "
    body = "import types\n" + TRAINING.replace("rankwatch.State(", stateless)
    options = ["--restarts=2", "--max-restarts=1", "--nnodes=2", "--rdzv-endpoint=node0"]
    job = launch(*options, body=body)
    job.add("node1", "node2")
    job.trains(0)
    job.add("node3")
    job.says("waits as a spare")
    pair = "{{ {node1}, {node2} }}".format(**network.addresses)
    network.drop(f"ip saddr {pair} ip daddr {pair}")
    (loser,) = {"node1", "node2"} - set(job.trains(1))
    job.says("waits as a spare", times=2)
    network.power_off("node3")
    assert sorted(job.trains(2)) == ["node1", "node2"]
    assert {note["step"] for note in job.notes("resumed")} == {0}
    job.stop()
    assert job.status(loser) == 0
    assert [note["is_exact"] for note in job.notes("done")] == [True, True]


def test_the_drill_loses_a_host(tmp_path):
    command, env = [*RANKWATCH, "drill", "lost-host"], environment_for(tmp_path)
    options = {"capture_output": True, "text": True, "timeout": TIMEOUT}
    result = subprocess.run(command, env=env, cwd=tmp_path, **options)
    assert result.returncode == 0 and "Drill passed" in result.stdout, result.stderr
    assert "warning" not in result.stderr


#: In one step, a batch has NaNs wherever `POISONED` holds.
POISONED = TRAINING.replace(
    "loss_of(wrapped, None).backward()",
    """is_poisoned = state.step == 5 and eval(os.environ["POISONED"])
        while state.step == 5 and not (folder / "go").exists():
            time.sleep(0.02)
        (loss_of(wrapped, None) * (torch.nan if is_poisoned else 1)).backward()""",
)


def course(job):
    incidents = (json.loads(file.read_text()) for file in sorted(job.reports()))
    return [
        (one["kind"], one["culprits"], *one["culprit_hosts"], one["replay"]) for one in incidents
    ]


@pytest.mark.parametrize("cause", ["host == 'node2'", "rank == 1"])
def test_hosts_swap_places_to_see_whether_a_nan_follows_the_host_or_the_data(
    network, launch, cause
):
    network.build(4)
    serve_a_store(network, "node0")
    options = ["--restarts=5", "--state-dir=state", "--nnodes=2", "--rdzv-endpoint=node0"]
    job = launch(*options, body=POISONED, env={"POISONED": cause})
    job.add("node1", "node2")
    assert job.trains(0) == ["node1", "node2"]
    job.add("node3")
    job.says(WARM)
    (job.folder / "go").touch()
    twice = [("non_finite", [1], "node2", "recurred")] * 2
    if cause == "rank == 1":
        assert job.status("node1") == job.status("node2") == 1
        assert course(job) == [*twice, ("non_finite", [1], "node1", "recurred")]
        assert (
            job.said("It has followed rank 1 from node2") and saved_step(job.folder / "state") == 5
        )
    else:
        assert job.trains(3) == ["node3", "node1"] and job.status("node2") == 1
        job.stop()
        third = ("non_finite", [0], "node2", "recurred")
        assert course(job) == [*twice, third, ("unhealthy", [0], "node2", None)]
        assert [note["is_exact"] for note in job.notes("done")] == [True, True]
    assert job.said("restart 2 of 5, from the last commit: node2 swaps places with node1")


def test_a_spare_gets_what_the_others_have_compiled(network, launch):
    compiling = """
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / host)
compiled = torch.compile(lambda x: x @ x)
"""
    body = TRAINING.replace("init(connect=False)\n", f"{compiling}init(connect=False)\n").replace(
        "with contextlib.suppress(rankwatch.Fault):\n",
        """compiled(torch.ones(4, 4))
counts = torch._dynamo.utils.counters["inductor"]
note("compiled", attempt=attempt, hits=counts["fxgraph_cache_hit"])
with contextlib.suppress(rankwatch.Fault):
""",
    )
    network.build(3)
    job = launch("--restarts=1", "--nnodes=2", "--rdzv-endpoint=node0", body=body)
    job.add("node0", "node1")
    job.trains(0)
    job.add("node2")
    job.says(WARM)
    network.power_off("node1")
    assert job.trains(1) == ["node0", "node2"]
    job.stop()
    hits = [[note["hits"] for note in job.of_attempt("compiled", attempt)] for attempt in (0, 1)]
    assert hits == [[0, 0], [1, 1]] and all(note["is_exact"] for note in job.notes("done"))


def test_standbys_that_run_the_script_take_over_on_all_hosts_and_give_way_to_a_spare(
    network, launch
):
    network.build(3)
    job = launch("--restarts=2", "--standby=script", "--nnodes=2", "--rdzv-endpoint=node0")
    job.add("node0", "node1")
    job.says("standby waits in State()")
    job.until(lambda: len(job.of_attempt("started", 1)) == 2, "the standbys' start")
    os.kill(job.pid("worker", 1), signal.SIGKILL)
    assert job.trains(1) == ["node0", "node1"] and len(job.of_attempt("started", 1)) == 2
    job.add("node2")
    job.says(WARM)
    job.until(lambda: len(job.of_attempt("started", 2)) == 2, "the next standbys' start")
    network.power_off("node1")
    assert job.trains(2) == ["node0", "node2"]
    job.stop()
    assert [note["is_exact"] for note in job.notes("done")] == [True, True]
