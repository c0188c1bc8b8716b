"""The processes: a supervisor, its worker, and the children of isolated runs."""
