"""``State``: what a job resumes from."""
