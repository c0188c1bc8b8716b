"""Code that is timed. It runs in fresh processes, and imports only what it needs."""

import os
import resource


def percentile(values, percent):
    return sorted(values)[min(len(values) - 1, len(values) * percent // 100)]


def resident_bytes():
    with open(f"/proc/{os.getpid()}/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()
