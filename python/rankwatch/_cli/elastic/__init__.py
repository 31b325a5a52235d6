"""Lets a job go on with other hosts, under torchrun's elastic rendezvous.

torchrun's agent lives through a regrouping, and so do its keepers' processes and fork servers.
`member` decides what this host does, `regroup` agrees on that with the others through `rendezvous`,
and `local_keepers` passes it on to the keepers over `line`. `agent` and `launch` fit this into
torchrun.
"""

from .agent import install
from .member import Settings

__all__ = ["Settings", "install"]
