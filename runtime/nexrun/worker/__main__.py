"""`python -m nexrun.worker VERSION ROLE FD...`: how the scheduler starts these processes."""

import sys
from importlib import import_module

from nexrun.errors import NexrunError
from nexrun.system.patching import patch
from nexrun.version import VERSION_MISMATCH, __version__

version, role, *fds = sys.argv[1:]
del sys.argv[1:]  # a script that has become a job may still parse them
if version != __version__:
    print(f"Error: nexrun {__version__} is installed; restart the daemon", file=sys.stderr)
    sys.exit(VERSION_MISMATCH)
if role == "serve":
    try:
        patch()
    except NexrunError as error:
        sys.exit(f"Error: {error}")
import_module(f"nexrun.worker.{role}_main").main(*map(int, fds))
