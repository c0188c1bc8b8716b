"""Testing a schedule without waiting: the real scheduler and worker, on a virtual clock."""

from nexrun.client.client import RecordedRun
from nexrun.testing.simulation import Simulation, simulate

__all__ = ["RecordedRun", "Simulation", "simulate"]
