"""Turns values into pickles and tensors, and back."""
