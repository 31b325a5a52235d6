"""Sets a worker up before its script, in a new process or from the fork server."""
