"""Compares this job's settings and first weights with those of the job that wrote a save."""
