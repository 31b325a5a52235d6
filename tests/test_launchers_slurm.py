"""A private Slurm, with a controller and two nodes."""

import re
import secrets
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import host_jobs as jobs
from support.hosts import ADDRESSES, NODES, cluster, need
from support.jobs import RANKWATCH, eventually

pytestmark = pytest.mark.slow

EXEC = [*RANKWATCH, "exec"]
COUNTING = "from counting import *\n"
WIRE = {"GLOO_SOCKET_IFNAME": "wire"}
SHOW = """
import os
names = ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
os.write(1, " ".join(os.environ.get(name, "-") for name in names).encode() + b"\\n")
"""

CONFIGURATION = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/head.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MailProg=/bin/true
KillWait=90
MessageTimeout=60
NodeName=node[08-09] CPUs=4
NodeName=alias NodeHostname=head NodeAddr={head} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm():
    """Gives the words that run a command on the controller's host."""
    need("slurmctld", "slurmd", "srun", "munged")
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as name, cluster(folder := Path(name)) as hosts:
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(folder=folder, head=ADDRESSES["head"])
        )
        # No setting here uses control groups, but the newer plugin would make one as it loads.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "key").write_bytes(secrets.token_bytes(64))
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder / file}" for option, file in files.items()]
        hosts.serve("head", "munged", "--foreground", "--force", *options)
        eventually((folder / "munge").exists, "munge")
        configured = ["env", f"SLURM_CONF={folder}/slurm.conf"]
        hosts.serve("head", *configured, "slurmctld", "-D")
        for host, node in [("head", "alias"), *zip(NODES, NODES, strict=True)]:
            hosts.serve(host, *configured, "slurmd", "-D", "-N", node)

        def slurm(line):
            return [*hosts.on("head"), *configured, *shlex.split(line)]

        def is_ready():
            assert all(daemon.poll() is None for daemon in hosts.daemons), "a daemon has ended"
            return subprocess.run(slurm("sinfo -ho %t"), capture_output=True).stdout == b"idle\n"

        try:
            eventually(is_ready, "the nodes")
            yield slurm
        finally:
            print((folder / "daemons.log").read_text()[-3000:])


@pytest.fixture
def srun(slurm):
    return [*slurm("srun --nodelist=node[08-09] --ntasks=3 --distribution=plane=2"), *EXEC]


def test_a_killed_rank_is_reported(run, srun):
    srun.insert(srun.index("srun") + 1, "--kill-on-bad-exit")
    jobs.assert_killed(run(jobs.KILLED, launcher=srun, env=WIRE))


def test_warm_restarts_work_across_hosts(run, srun):
    job = run(jobs.RESTARTED, "--restarts=2", launcher=srun, prelude=COUNTING, env=WIRE)
    jobs.assert_restarted(job)


def test_the_others_save_for_a_keeper_that_is_killed(start, srun):
    job = start(jobs.LOSES_A_KEEPER, "--state-dir=state", launcher=srun, prelude=COUNTING, env=WIRE)
    jobs.assert_saved_by_the_others(job.wait_for("failing", [2]))


def test_sigusr1_arrives_once_and_scancel_saves(start, run, slurm, srun, tmp_path):
    how = {"launcher": srun, "prelude": COUNTING, "env": WIRE}
    body = """
        # A Python handler runs once for signals that come together, and this gets a byte for each.
        signal.signal(signal.SIGUSR1, lambda *_: note("signalled"))
        log = os.open(folder / f"signals{rank}", os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK)
        signal.set_wakeup_fd(log)
        note("job", id=os.environ["SLURM_JOB_ID"])
        count(10**6, pause=0.05)
        """
    job = start(body, f"--state-dir={tmp_path}/state", "--save-every=3s", **how).wait_for("step")
    number = job.notes("job")[0]["id"]

    def after_some_steps(line):
        subprocess.run(slurm(line), check=True)
        steps = len(job.notes("step"))
        eventually(lambda: len(job.notes("step")) > steps + 60, "more steps")

    after_some_steps(f"scancel --signal=USR1 {number}")
    job.wait_for("signalled")
    assert [len(file.read_bytes()) for file in job.folder.glob("signals*")] == [1, 1, 1]

    # On a busy machine, the savers' imports alone can take longer than KillWait.
    eventually(lambda: list(tmp_path.glob("state/save-*")), "a first save")
    subprocess.run(slurm(f"scancel {number}"), check=True)
    eventually(lambda: not job.living(), "the job to end")
    assert job.incidents == []
    last = max(note["step"] for note in job.notes("step"))

    job = run(f"count({last + 2})", f"--state-dir={tmp_path}/state", **how)
    assert [note["step"] for note in job.notes("resumed")] == [last] * 3
    assert [note["is_right"] for note in job.notes("done")] == [True] * 3
    assert job.statuses == [0]


def test_only_the_tasks_of_a_step_are_ranks(run, slurm):
    line = f"""#!/bin/sh
        "$@"; echo
        srun --nodes=1 --ntasks=1 "$@"; echo
        srun --nodes=1 --ntasks=2 "$@"; echo
        srun --nodelist=alias,node09 --ntasks=2 "$@"; echo
        MASTER_ADDR=mine srun --mpi=pmi2 --ntasks=2 "$@"; echo
        srun --ntasks=2 {shlex.join(EXEC)} -- printenv MASTER_PORT > ports
        """
    submit = "sbatch --wait --quiet --nodelist=alias,node09 --ntasks=4 --ntasks-per-node=2"
    launcher = ["sh", "-c", 'printf %s "$0" > batch; exec "$@"', line]
    launcher += [*slurm(f"{submit} --output=shown --error=stderr batch"), *EXEC]
    job = run(SHOW, launcher=launcher, prelude="")
    shown = (job.folder / "shown").read_text()
    steps = [sorted(re.sub(r" \d{5}", "", step).splitlines()) for step in shown.split("\n\n")[:-1]]
    masters = ["127.0.0.1", ADDRESSES["head"], "mine"]
    assert steps == [["- - - -"]] * 2 + [[f"0 2 {master}", f"1 2 {master}"] for master in masters]
    ports = re.findall(r"\d{5}", shown + (job.folder / "ports").read_text())
    assert ports[::2] == ports[1::2]
    assert len(set(ports)) == 4


def test_ranks_that_fail_before_they_meet_share_an_incident(run, slurm):
    launcher = [*slurm("srun --nodelist=node08 --ntasks=3"), *EXEC]
    job = run("import no_such_module", launcher=launcher, prelude="")
    assert (job.incident["kind"], job.incident["culprits"]) == ("exception", [0, 1, 2])


def test_torchrun_keeps_its_own_ranks_under_srun(run, slurm):
    shape = "--nnodes=2 --nproc-per-node=2 --node-rank=$SLURM_NODEID --master-addr=node08"
    shell = ["sh", "-c", f'exec {shlex.join(RANKWATCH)} run {shape} "$0"']
    job = run(SHOW, launcher=[*slurm("srun -w node[08-09] -n 2"), *shell], prelude="")
    assert sorted(job.stdout.splitlines()) == [f"{rank} 4 node08 29500" for rank in range(4)]


def test_mpirun_keeps_its_own_ranks_in_an_allocation(run, slurm):
    need("mpirun.openmpi")
    line = "salloc --quiet --nodelist=node[08-09] --ntasks-per-node=2"
    line += " mpirun.openmpi --allow-run-as-root --bind-to none"
    job = run(SHOW, launcher=[*slurm(line), *EXEC], prelude="")
    shown = sorted(line.split()[:3] for line in job.stdout.splitlines())
    assert shown == [[str(rank), "4", "node08"] for rank in range(4)]


def test_a_command_typed_into_an_interactive_step_runs_alone(run, slurm):
    typed = "import pty, sys; pty.spawn(sys.argv[1:])"
    launcher = [sys.executable, "-c", typed, *slurm("srun --nodelist=node08 --ntasks=2 --pty")]
    launcher += ["sh", "-c", '[ -t 0 ] && "$@"; exit 0', "sh", *EXEC]
    assert run(SHOW, launcher=launcher, prelude="").stdout.split() == ["-"] * 4
