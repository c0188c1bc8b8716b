"""Running users' code, in a greenlet or a process, and ending it when its time is up."""
