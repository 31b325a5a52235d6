"""Captures all of a State's values, and puts them back into the script's objects."""
