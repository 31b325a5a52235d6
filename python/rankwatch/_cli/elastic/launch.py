"""Has torchrun start keepers, or work out the variables for those that it started earlier."""

import os
import socket
from collections import UserString
from typing import Any

from torch.distributed import PrefixStore, TCPStore
from torch.distributed.elastic.agent.server import local_elastic_agent
from torch.distributed.elastic.agent.server.api import Worker, WorkerState

from .grouping import Grouping, address_of
from .line import SPARE


class Launch:
    def __init__(self, agent: Any) -> None:
        self._agent, self._group = agent, agent._worker_group
        self._handler = self._group.spec.rdzv_handler
        #: The servers of the last, this and the next grouping's stores, if they are on this host.
        self._last_store = self._store = self._next_store = None
        self._real_start = local_elastic_agent.start_processes
        local_elastic_agent.start_processes = self._start_processes
        self._is_dry = False
        self._variables: dict[int, dict[str, str]] = {}
        self._prefixes: dict[int, UserString] = {}

    def start_spares(self) -> None:
        """Until they have a seat, the keepers get the first host's ranks."""
        group, size = self._group, self._group.spec.local_world_size
        hosts = self._handler.settings.max_nodes
        ranks = range(size)
        self._place(0, hosts, ranks, ranks, (size * hosts, size * hosts))
        group.master_addr, group.master_port, group.store = "localhost", 0, self._handler._store
        os.environ[SPARE] = "1"
        try:
            self._agent._start_workers(group)
        finally:
            del os.environ[SPARE]
        self.note_pids()

    def open_store(self) -> int:
        """A store that an earlier grouping has used holds the addresses of ranks that are gone."""
        if not self._handler.use_agent_store:
            with socket.socket() as probe:
                probe.bind(("", 0))
                return int(probe.getsockname()[1])
        self._next_store = store = TCPStore(self._handler._this_node.addr, 0, is_master=True)
        return int(store.port)

    def variables_in(self, grouping: Grouping, name: str, port: int) -> dict[int, dict[str, str]]:
        """Makes torchrun's agent one of this grouping. Returns its variables for each keeper."""
        agent, group, role = self._agent, self._group, self._group.spec.role
        in_role = sum(host.size for host in grouping.members if host.role == role)
        ranks, role_ranks = grouping.ranks_of(name), grouping.ranks_of(name, role)
        seat, hosts = grouping.seats.index(name), len(grouping.seats)
        self._place(seat, hosts, ranks, role_ranks, (grouping.world_size, in_role))
        group.master_addr, group.master_port = address_of(grouping.seats[0]), port
        prefix = f"torch.rendezvous.{self._handler.get_run_id()}.{grouping.round}"
        agent._store = group.store = PrefixStore(prefix, self._handler._store)
        # The old workers may still be using the old store.
        self._last_store, self._store, self._next_store = self._store, self._next_store, None
        # These servers are running already.
        agent._setup_local_watchdog = agent._setup_healthcheck = lambda **_: None
        self._is_dry = True
        try:
            agent._start_workers(group)
        finally:
            self._is_dry = False
            del agent._setup_local_watchdog, agent._setup_healthcheck
        return self._variables

    def note_pids(self) -> None:
        for rank, pid in self._agent._pcontext.pids().items():
            self._group.workers[rank].id = pid
        self._group.state = WorkerState.HEALTHY

    def _place(
        self, seat: int, hosts: int, ranks: range, role_ranks: range, sizes: tuple[int, int]
    ) -> None:
        group = self._group
        group.group_rank, group.group_world_size = seat, hosts
        group.workers = [
            Worker(local, rank, role_rank, *sizes)
            for local, (rank, role_rank) in enumerate(zip(ranks, role_ranks, strict=True))
        ]

    def _start_processes(self, **given: Any) -> Any:
        prefixes = given["log_line_prefixes"] or {}
        if self._is_dry:
            self._variables = given["envs"]
            for rank, prefix in prefixes.items():
                self._prefixes[rank].data = prefix
            return self._agent._pcontext
        # A prefix may name the rank, and torchrun's log threads keep the object that they get.
        self._prefixes = {rank: UserString(prefix) for rank, prefix in prefixes.items()}
        return self._real_start(**given | {"log_line_prefixes": self._prefixes or None})
