"""Commits: writes them into the keeper's memory, and loads them from there."""
