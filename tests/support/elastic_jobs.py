"""A job under torchrun's elastic rendezvous, whose hosts come and go."""

import subprocess
import sys

import pytest

from .host_jobs import PEER_PORTS, HostsJob
from .hosts import need
from .jobs import RANKWATCH, environment_for, eventually

#: At two ranks, the order in which gradients are added makes no difference, so one process can
#: work out what an undisturbed job would have.
TRAINING = """
def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    return model, torch.optim.AdamW(model.parameters())

def loss_of(model, generator):
    return model(torch.randn(4, 8, generator=generator)).square().mean()

def undisturbed(steps):
    model, optimizer = build()
    generators = [torch.Generator().manual_seed(peer) for peer in range(2)]
    for _ in range(steps):
        optimizer.zero_grad()
        for generator in generators:
            (loss_of(model, generator) / 2).backward()
        optimizer.step()
    return model

host = os.uname().nodename
note("started", host=host, attempt=attempt, keeper=os.getppid(), size=size)
while (folder / f"pause-{attempt}").exists():
    time.sleep(0.02)
init(connect=False)
model, optimizer = build()
wrapped = DDP(model)
torch.manual_seed(rank)
state = rankwatch.State(model=model, optimizer=optimizer, step=0, ranks=0)
note("resumed", step=state.step, attempt=attempt, host=host, size=size, ranks=state.ranks)
with contextlib.suppress(rankwatch.Fault):
    while True:
        optimizer.zero_grad()
        loss_of(wrapped, None).backward()
        optimizer.step()
        tally = torch.tensor([1, int((folder / "stop").exists())])
        dist.all_reduce(tally)
        state.step, state.ranks = state.step + 1, state.ranks + tally[0].item()
        note("step", step=state.step, attempt=attempt)
        state.commit()
        if tally[1]:
            break
        time.sleep(0.1)
    pairs = zip(model.parameters(), undisturbed(state.step).parameters())
    note("done", is_exact=all(torch.equal(*pair) for pair in pairs), step=state.step)
"""
_SERVE = """
import signal, torch.distributed as dist
store = dist.TCPStore("localhost", 29400, is_master=True)
signal.pause()
"""


def serve_a_store(network, host):
    network.serve(host, sys.executable, "-c", _SERVE)


def serve_etcd(network, host):
    need("etcd")
    pytest.importorskip("etcd")
    url = f"http://{network.addresses[host]}:2379"
    options = [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
    network.serve(host, "etcd", "--enable-v2", "--data-dir=etcd", *options)
    log = network.folder / "daemons.log"
    eventually(lambda: "ready to serve client requests" in log.read_text(), "etcd to start")


class ElasticJob(HostsJob):
    """`processes` has a launcher for each call of `add`."""

    def __init__(self, folder, network, *options, body=TRAINING, **more):
        super().__init__(folder, network, body, *options, hosts=0, **more)
        self.launchers = {}

    def add(self, *hosts, **variables):
        for host in hosts:
            command = [*self.network.on(host), *RANKWATCH, "run", f"--ports={PEER_PORTS}"]
            command += ["--rdzv-backend=c10d", "--rdzv-id=job", *self.options, str(self.script)]
            env = environment_for(self.folder) | self.env | variables
            del env["GLOO_SOCKET_IFNAME"]
            with open(self.folder / "stderr", "ab") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.launchers[host] = subprocess.Popen(
                    command, env=env, cwd=self.folder, start_new_session=True, **streams
                )
            self.processes.append(self.launchers[host])

    def until(self, condition, what):
        def happened():
            has_ended = None not in self.statuses
            result = condition()
            assert result or not has_ended, f"the job ended before {what}"
            return result

        return eventually(happened, what)

    def says(self, words, times=1):
        self.until(lambda: len(self.said(words)) >= times, f"it said {words!r}")

    def of_attempt(self, event, attempt):
        found = [note for note in self.notes(event) if note["attempt"] == attempt]
        return sorted(found, key=lambda note: (note["rank"], note["at"]))

    def trains(self, attempt, steps=5):
        """Waits for so many steps of that attempt, and returns the host of each rank."""

        def made():
            return len({note["step"] for note in self.of_attempt("step", attempt)}) >= steps

        self.until(made, f"the steps of attempt {attempt}")
        return [note["host"] for note in self.of_attempt("resumed", attempt)]

    def redone(self, attempt):
        """How many finished steps that attempt has gone back."""
        (step,) = {note["step"] for note in self.of_attempt("resumed", attempt)}
        return max(note["step"] for note in self.notes("step") if note["attempt"] < attempt) - step

    def status(self, host):
        eventually(lambda: self.launchers[host].poll() is not None, f"{host} to leave")
        return self.launchers[host].returncode

    def stop(self):
        (self.folder / "stop").touch()
        return self.finish()
