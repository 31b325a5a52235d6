"""Who can reach a keeper, and what its links cost. Most workers here do without torch."""

import contextlib
import math
import os
import random
import signal
import socket
from pathlib import Path

import pytest
from support import sockets
from support.jobs import TIMEOUT, eventually, free_port

BARE = "from bare import *\n"
NOBODY = 65534


def linked(job):
    """Returns the keepers, once each has a connection for each neighbour."""
    job.wait_for("pid")
    keepers = [note["keeper"] for note in job.notes("pid")]
    distances = [1 << bit for bit in range((job.ranks - 1).bit_length())]
    neighbours = len({sign * distance % job.ranks for distance in distances for sign in (1, -1)})
    eventually(lambda: min(sockets.connections(keepers)) >= neighbours, "the links")
    return keepers


def assert_a_death_is_heard(job, rank=1):
    os.kill(job.pid("worker", rank), signal.SIGKILL)
    job.finish().assert_fault("died", [rank])
    assert not job.said("warning")


def is_hung_up(caller):
    with contextlib.suppress(ConnectionError):
        while caller.recv(4096):
            pass
    return True


def test_callers_that_are_no_keepers_are_turned_away_and_do_no_harm(start):
    port = free_port(21)
    job = start("serve()", f"--ports={port}-{port + 20}", prelude=BARE)
    keeper = linked(job)[0]
    (address,) = sockets.listening(keeper)
    assert address[0] == "127.0.0.1" and port <= address[1] <= port + 20
    before = sockets.private_memory(keeper), len(sockets.descriptors(keeper))

    with contextlib.ExitStack() as stack:
        idlers = [
            stack.enter_context(socket.create_connection(address, TIMEOUT)) for _ in range(300)
        ]
        noise = random.Random(1).randbytes(8 << 20)
        for garbage in (b"GET / HTTP/1.1\r\n\r\n", b"\xff" * (32 << 20), bytes(9), noise):
            with socket.create_connection(address, TIMEOUT) as caller:
                with contextlib.suppress(ConnectionError):
                    caller.sendall(garbage)
                assert is_hung_up(caller)
        assert len(sockets.descriptors(keeper)) < before[1] + 140
        assert all(map(is_hung_up, idlers))
    assert sockets.private_memory(keeper) < before[0] + (2 << 20)
    assert not job.notes("fault")
    assert_a_death_is_heard(job)


def test_two_jobs_with_the_same_ports_and_token_never_cross(start):
    port = free_port(21)
    options = {"prelude": BARE, "env": {"RANKWATCH_TOKEN": "shared"}}
    first = start("serve()", f"--ports={port}-{port + 20}", **options)
    linked(first)
    # The second job's store begins with the endpoints of an attempt whose ports the first job has.
    second = start(
        f"""
        for entry in Path({str(first.folder)!r}).glob(f"rankwatch-endpoint-{{(rank + 1) % size}}"):
            stale = entry.read_bytes()[:-32] + bytes(32)
            with contextlib.suppress(FileExistsError), open(folder / entry.name, "xb") as file:
                file.write(stale)
        serve()
        """,
        f"--ports={port}-{port + 20}",
        **options | {"prelude": BARE + "import contextlib\n"},
    )
    linked(second)
    assert_a_death_is_heard(second)
    for rank in range(first.ranks):
        os.kill(first.pid("worker", rank), signal.SIGUSR1)
    first.finish().assert_healthy()


def test_keepers_with_different_tokens_say_so_and_leave_the_job_alone(run):
    job = run(
        "init()",
        ranks=2,
        prefix=["sh", "-c", 'RANKWATCH_TOKEN="secret $RANK" exec "$@"', "-"],
    )
    assert job.statuses == [0, 0] and not job.incidents
    assert job.said() == job.said("RANKWATCH_TOKEN is not the same") != []


def test_a_rank_that_joins_first_and_dies_as_its_group_forms_is_linked(run):
    job = run(
        """
        from rankwatch._runtime import events
        from rankwatch._torch import peers

        def join(*arguments, real=peers.join):
            if rank == 2:
                wait_for("joined", [0, 1])
            joined = real(*arguments)
            note("joined")
            return joined

        # No key is read in the background, as when the GIL is held.
        events.endpoints_wanted.clear()
        peers.join = join
        with handler():
            init(connect=False)
            die() if rank == 1 else dist.barrier()
        """,
        launcher="run",
    )
    job.assert_fault("died", [1])
    assert not job.said("warning")


def as_nobody(attempt):
    """What `attempt` returns in a process of another user: True or False."""
    if not (child := os.fork()):
        status = 2
        try:
            os.setuid(NOBODY)
            status = int(not attempt())
        finally:
            os._exit(status)
    return [True, False][os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_gets_nothing_from_local_sockets_or_shared_memory(start):
    job = start("serve()", "--state-dir=state", prelude=BARE, launcher="run", ranks=2)
    keeper = linked(job)[0]
    processes = job.living()
    names = {name for pid in processes for name in sockets.local_names(pid)}
    assert len(names) == 3, "the launcher's relay, and a status socket for each keeper"

    def is_answered(name):
        with socket.socket(socket.AF_UNIX) as caller, contextlib.suppress(ConnectionError):
            caller.connect("\0" + name[1:])
            caller.sendall(b"rankwatch: from another user\n")
            caller.shutdown(socket.SHUT_WR)
            return bool(caller.recv(1))
        return False

    def can_be_opened(path):
        with contextlib.suppress(PermissionError), open(path, "rb"):
            return True
        return False

    assert not any(as_nobody(lambda name=name: is_answered(name)) for name in names)
    assert not job.said("another user")
    assert sum(map(is_answered, names)) == 2 and job.said("another user")
    memory = [path for path, target in sockets.descriptors(keeper).items() if "memfd:" in target]
    assert memory and all(map(can_be_opened, memory))
    assert not as_nobody(lambda: any(map(can_be_opened, memory)))
    assert "/dev/shm" not in Path(f"/proc/{keeper}/maps").read_text()
    assert_a_death_is_heard(job)


@pytest.mark.slow
def test_256_keepers_join_with_few_requests_and_all_hear_of_a_death(start):
    job = start("serve()", "--unreachable=never", prelude=BARE, ranks=256)
    keepers, bits = linked(job), math.log2(job.ranks)
    assert max(note["requests"] for note in job.notes("pid")) <= 6 * bits
    # Both ends of a link may have dialled.
    assert max(sockets.connections(keepers)) <= 6 * bits
    os.kill(job.pid("worker", 170), signal.SIGKILL)
    job.finish()
    assert (job.incident["kind"], job.incident["culprits"]) == ("died", [170])
    heard = sorted((note["rank"], note["kind"], note["culprits"]) for note in job.notes("fault"))
    assert heard == [(rank, "died", [170]) for rank in range(256) if rank != 170]
    assert len(job.incident["cohorts"]) < 10
