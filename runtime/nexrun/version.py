__version__ = "0.1.0"

VERSION_MISMATCH = 78
"""The exit code of a worker that finds itself to be of another nexrun than its scheduler."""
