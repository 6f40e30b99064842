"""One job, from its plan to its result. Nothing here starts a process or prints progress."""
