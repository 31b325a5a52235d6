"""Reads what a job has left in its state folder."""

import pytest


def saved_step(folder):
    """The value `step` in the newest save."""
    import torch.distributed.checkpoint as dcp

    found = {"step": None}
    with pytest.warns(UserWarning):
        dcp.load(found, checkpoint_id=max(folder.glob("save-*")), no_dist=True)
    return found["step"]
