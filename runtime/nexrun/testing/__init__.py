"""Testing a schedule without waiting: the real scheduler and worker, on a virtual clock."""

from nexrun.testing.simulation import SimulatedRun, Simulation, simulate

__all__ = ["SimulatedRun", "Simulation", "simulate"]
