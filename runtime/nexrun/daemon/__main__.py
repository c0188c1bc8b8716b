"""`python -m nexrun.daemon FD PAGE_FD [CONTROL_FD]`: the scheduler of a program that is its worker.

It never kills or replaces that program. With CONTROL_FD it serves that one client, and no slots.
"""

import os
import signal
import socket
import sys

from nexrun.system.patching import patch

patch()

from nexrun.daemon.hosted import HostedDaemon  # noqa: E402

for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, lambda *_: None)  # a service's stop reaches us too, but is the program's
fd, page_fd, *control_fds = map(int, sys.argv[1:])
HostedDaemon(fd, page_fd).run(socket.socket(fileno=control_fds[0]) if control_fds else None)
os._exit(0)
