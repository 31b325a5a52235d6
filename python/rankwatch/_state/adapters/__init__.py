"""Knows what each kind of PyTorch object holds beyond its `state_dict`."""
