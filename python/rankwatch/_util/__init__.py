"""Small tools that know nothing of jobs, faults or torch."""
