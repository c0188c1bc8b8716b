"""This release, which a worker must share with its scheduler."""

__version__ = "0.2.0"

VERSION_MISMATCH = 78
"""The exit code of a worker that finds itself to be of another nexrun than its scheduler."""
