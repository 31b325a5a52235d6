"""Hands a commit over to new workers when the hosts regroup, from memory to memory.

Keepers end at a regrouping, and each host's agent lives on. Its `CommitServer` holds the commit.
"""

from .commit_server import CommitServer
from .local import VARIABLES
from .planning import Commit, Plan, plan

__all__ = ["VARIABLES", "Commit", "CommitServer", "Plan", "plan"]
