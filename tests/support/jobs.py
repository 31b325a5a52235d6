"""Starts real jobs, and reads what they did."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

RANKWATCH = [sys.executable, "-m", "rankwatch"]
TIMEOUT = float(os.environ.get("TEST_TIMEOUT", 120))
_SETTINGS = ("RANKWATCH_", "TORCH_NCCL_", "NCCL_ASYNC", "TORCHELASTIC_")


#: The sockets that reserve this process's ports.
_reservations = []


def free_port(count=1):
    """The first of `count` ports in a row that no other test gets while this process lives.

    They lie below the range that the kernel hands out. A job binds them much later, so each is
    reserved by the name of an abstract socket, which only one process can hold.
    """
    while True:
        port = 20000 + int.from_bytes(os.urandom(2), "little") % 9000
        if all(map(reserve, range(port, port + count))):
            return port


def reserve(port):
    reservation = socket.socket(socket.AF_UNIX)
    try:
        reservation.bind(f"\0rankwatch-test-port-{port}")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
    except OSError:
        reservation.close()
        return False
    _reservations.append(reservation)
    return True


def eventually(condition, what, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def environment_for(folder, backend="gloo"):
    path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS)} | {
        "PYTHONPATH": ":".join(os.path.abspath(entry) for entry in ":".join(path).split(":")),
        "KIT_FOLDER": str(folder),
        "KIT_BACKEND": backend,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def loopback_host(number, port):
    """The launcher and the variables of one host of a job that needs two. Host 1 has the store."""
    address = f"127.0.0.{number}"
    launcher = [*RANKWATCH, "run", "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-id=job"]
    launcher += [f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf=is_host={number == 1:d}"]
    launcher += [f"--local-addr={address}"]
    return launcher, {"_RANKWATCH_HOST": address, "RANKWATCH_TOKEN": "hush"}


class Job:
    """`launcher` is "run" or "torchrun", or else one process a rank: "exec" or "python".

    A list is a command that starts all ranks, and gets the options and the script.
    """

    def __init__(self, folder, body, *options, ranks=3, launcher="exec", backend="gloo", **more):
        folder.mkdir()
        self.folder, self.ranks = folder, ranks
        self.script = folder / "train.py"
        self.script.write_text(more.pop("prelude", "from kit import *\n") + textwrap.dedent(body))
        (folder / "notes").touch()
        environment = environment_for(folder, backend) | more.pop("env", {})
        options = ["--share-gpu", *options] if backend == "nccl" else list(options)
        program = [str(self.script), *more.pop("arguments", [])]
        stdin, prefix = more.pop("stdin", subprocess.DEVNULL), more.pop("prefix", [])
        assert not more, more

        if isinstance(launcher, list):
            commands = [([*launcher, *options, *program], environment)]
        elif launcher in ("run", "torchrun"):
            head = (
                [*RANKWATCH, "run"]
                if launcher == "run"
                else [sys.executable, "-m", "torch.distributed.run"]
            )
            shape = [
                f"--nproc-per-node={ranks}",
                "--master-addr=127.0.0.1",
                f"--master-port={free_port()}",
            ]
            commands = [([*head, *options, *shape, *program], environment)]
        else:
            head = [*RANKWATCH, "exec", *options] if launcher == "exec" else [sys.executable]
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            environment["WORLD_SIZE"] = str(ranks)
            if launcher == "python" and backend == "nccl":
                environment |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
            places = (
                {"RANK": str(rank), "LOCAL_RANK": str(rank), "NCCL_HOSTID": f"rank-{rank}"}
                for rank in range(ranks)
            )
            commands = [([*head, *program], environment | place) for place in places]

        with open(folder / "stdout", "ab") as stdout, open(folder / "stderr", "ab") as stderr:
            streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
            self.processes = [
                subprocess.Popen(
                    [*prefix, *command], env=env, cwd=folder, start_new_session=True, **streams
                )
                for command, env in commands
            ]

    def finish(self):
        """Waits for the job's end, and checks that nothing of it is left."""
        eventually(lambda: None not in self.statuses, "the job to end")
        eventually(lambda: not self.living(), "the job's last process to end", timeout=10)
        return self

    @property
    def statuses(self):
        return [process.poll() for process in self.processes]

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    def said(self, words=""):
        """The lines that rankwatch printed and that hold these words."""
        return [
            line
            for line in self.stderr.splitlines()
            if line.startswith("rankwatch:") and words in line
        ]

    def notes(self, event):
        lines = (self.folder / "notes").read_text().split("\n")[:-1]
        return [note for note in map(json.loads, lines) if note["event"] == event]

    def noted(self, event):
        """The ranks that noted the event, each as often as it did."""
        return sorted(note["rank"] for note in self.notes(event))

    @property
    def results(self):
        return sorted((note["name"], note["rank"], note["value"]) for note in self.notes("result"))

    def wait_for(self, event, ranks=None):
        ranks = set(range(self.ranks) if ranks is None else ranks)

        def happened():
            ended = None not in self.statuses
            done = ranks <= set(self.noted(event))
            assert done or not ended, f"the job ended before {event}"
            return done

        eventually(happened, event)
        return self

    def pid(self, role, rank):
        return next(note[role] for note in self.notes("pid") if note["rank"] == rank)

    def line(self, marker):
        lines = self.script.read_text().splitlines()
        (number,) = [index for index, line in enumerate(lines, 1) if marker in line]
        return number

    def place(self, marker):
        return f"train.py:{self.line(marker)}"

    @property
    def incidents(self):
        files = sorted((self.folder / "rankwatch-reports").glob("*.json"))
        incidents = [json.loads(file.read_text()) for file in files]
        for incident in incidents:
            ranks = sorted(rank for cohort in incident["cohorts"] for rank in cohort["ranks"])
            assert ranks == list(range(self.ranks)), "each rank is in exactly one cohort"
        return incidents

    @property
    def incident(self):
        (incident,) = self.incidents
        return incident

    def cohort(self, rank):
        return next(cohort for cohort in self.incident["cohorts"] if rank in cohort["ranks"])

    def own_line(self, rank):
        """The innermost line of the script in the rank's stack."""
        return [
            frame["line"]
            for frame in self.cohort(rank)["stack"]
            if frame["file"] == str(self.script)
        ][-1]

    def assert_fault(self, kind, culprits, heard_by=None):
        """There is one incident, printed once, and each of these ranks had one `Fault` for it."""
        assert (self.incident["kind"], self.incident["culprits"]) == (kind, culprits)
        assert len(self.said(f"rankwatch: {kind}: ")) == 1
        heard_by = (
            [rank for rank in range(self.ranks) if rank not in culprits]
            if heard_by is None
            else heard_by
        )
        faults = [note for note in self.notes("fault") if note["rank"] in heard_by]
        assert sorted(note["rank"] for note in faults) == heard_by
        assert all(note["kind"] == kind and Path(note["report"]).is_file() for note in faults)
        assert set(heard_by) <= set(self.noted("handled"))
        assert "terminate called" not in self.stderr

    def assert_healthy(self):
        assert set(self.statuses) == {0}
        assert not (self.folder / "rankwatch-reports").exists()
        assert self.said() == []

    def living(self):
        """The processes that this job has started, known by a variable that they inherit."""
        marker, found = f"KIT_FOLDER={self.folder}".encode(), []
        for file in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if marker in file.read_bytes().split(b"\0"):
                    found.append(int(file.parent.name))
        return found

    def close(self):
        for pid in self.living():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        print(f"--- statuses {self.statuses}\n--- stderr\n{self.stderr[-6000:]}")
        print(f"--- notes\n{(self.folder / 'notes').read_text()[-4000:]}")
        for process in self.processes:
            process.wait()
