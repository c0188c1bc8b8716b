"""What joins the scheduler and a worker: typed messages on a socket, and a page of memory."""
