"""Open MPI's and MPICH's mpirun, on one host and on several."""

import shlex

import pytest
from support import host_jobs as jobs
from support.hosts import ADDRESSES, NODES, cluster, need
from support.jobs import RANKWATCH, eventually
from support.saved import saved_step

pytestmark = pytest.mark.slow

EXEC = [*RANKWATCH, "exec"]
WIRE = {"GLOO_SOCKET_IFNAME": "wire"}
SHOW = "import os; os.write(1, '{MASTER_ADDR} {MASTER_PORT}\\n'.format(**os.environ).encode())"


@pytest.fixture(scope="module")
def mpirun(tmp_path_factory):
    need("mpirun.openmpi", "mpirun.mpich")
    with cluster(tmp_path_factory.mktemp("mpi")) as hosts:
        ssh = hosts.folder / "remote"
        cases = "".join(
            f'{node}) exec {shlex.join(hosts.on(node))} sh -c "$*";; ' for node in NODES
        )
        ssh.write_text(f'#!/bin/sh\nhost=$1; shift\ncase "$host" in {cases}esac\n')
        ssh.chmod(0o755)
        programs = {
            "openmpi": [
                *["mpirun.openmpi", "--allow-run-as-root", "--bind-to", "none"],
                *["--mca", "plm_rsh_agent", str(ssh), "--mca", "plm_rsh_no_tree_spawn", "1"],
                *["--mca", "orte_tmpdir_base", str(hosts.folder)],
            ],
            "mpich": ["mpirun.mpich", "-launcher", "rsh", "-launcher-exec", str(ssh)],
        }

        def mpirun(kind, on, places="node08:2,node09:1"):
            start = [*hosts.on(on), "env", f"XDG_CACHE_HOME={hosts.folder}"]
            return [*start, *programs[kind], "-host", places, "-n", "3"]

        yield mpirun


@pytest.mark.parametrize(("kind", "on"), [("openmpi", "head"), ("mpich", "head")])
def test_a_killed_rank_is_reported(run, mpirun, kind, on):
    jobs.assert_killed(run(jobs.KILLED, launcher=[*mpirun(kind, on), *EXEC], env=WIRE))


@pytest.mark.parametrize(("kind", "on"), [("openmpi", "node08"), ("mpich", "node08")])
def test_warm_restarts_work_across_hosts(run, mpirun, kind, on):
    how = {"launcher": [*mpirun(kind, on), *EXEC], "prelude": "from counting import *\n"}
    jobs.assert_restarted(run(jobs.RESTARTED, "--restarts=2", env=WIRE, **how))


def test_the_others_save_for_a_keeper_that_is_killed(start, mpirun):
    how = {"launcher": [*mpirun("openmpi", "head"), *EXEC], "prelude": "from counting import *\n"}
    job = start(jobs.LOSES_A_KEEPER, "--state-dir=state", env=WIRE, **how).wait_for("failing", [2])
    jobs.assert_saved_by_the_others(job)


@pytest.mark.parametrize("kind", ["openmpi", "mpich"])
def test_each_job_has_one_port_of_its_own(run, mpirun, kind):
    launcher = [*mpirun(kind, "node08", "node08:3"), *EXEC]
    seen = [set(run(SHOW, launcher=launcher, prelude="").stdout.splitlines()) for _ in range(3)]
    assert [len(places) for places in seen] == [1, 1, 1]
    # Two of these may be the same by chance.
    assert len(set.union(*seen)) > 1
    assert all(place.startswith("127.0.0.1 ") for place in set.union(*seen))


def test_the_script_can_still_use_mpi(run, mpirun):
    job = run(
        """
        import ctypes, os
        mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
        rank, world = ctypes.c_int(), ctypes.byref(ctypes.c_int.in_dll(mpi, "ompi_mpi_comm_world"))
        mpi.MPI_Init(None, None), mpi.MPI_Comm_rank(world, ctypes.byref(rank)), mpi.MPI_Finalize()
        os.write(1, f"{rank.value}={os.environ['RANK']}@{os.environ['MASTER_ADDR']} ".encode())
        """,
        launcher=[*mpirun("openmpi", "head"), "--mca", "btl", "self,tcp", *EXEC],
        prelude="",
    )
    assert sorted(job.stdout.split()) == [f"{rank}={rank}@node08" for rank in range(3)]
    job.assert_healthy()


def test_with_no_shared_home_rank_0_is_taken_to_be_where_mpirun_is(run, mpirun):
    apart = ["sh", "-c", 'XDG_CACHE_HOME=$PWD/$(hostname) exec "$@"', "sh"]
    job = run(SHOW, launcher=[*mpirun("openmpi", "node08"), *apart, *EXEC], prelude="")
    assert sorted(job.stdout.split()[::2]) == [ADDRESSES["node08"], "node08", "node08"]
    assert len(job.said("Set MASTER_ADDR")) == 1


def test_sigterm_to_open_mpi_leaves_a_save(start, mpirun):
    job = start(
        "count(9, lambda step: step == 4 and (note('stuck'), time.sleep(600)))",
        *["--state-dir=state", "--grace=1m"],
        launcher=[*mpirun("openmpi", "node08"), *EXEC],
        prelude="from counting import *\n",
        env=WIRE,
    ).wait_for("stuck")
    job.processes[0].terminate()
    eventually(lambda: not job.living(), "the savers' end")
    assert saved_step(job.folder / "state") == 4
