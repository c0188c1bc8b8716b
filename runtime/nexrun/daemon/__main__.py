"""`python -m nexrun.daemon ROLE FD`: how a worker or an isolated child starts, patching first."""

import sys
from importlib import import_module

from nexrun.daemon.loader import patch
from nexrun.errors import NexrunError

try:
    patch()
except NexrunError as error:
    sys.exit(f"Error: {error}")
import_module(f"nexrun.daemon.{sys.argv[1]}").main(int(sys.argv[2]))
