"""Saves: writes commits to the state folder, and loads them from there."""
