"""Who hears of the scheduler's events. Each file is one receiver, and none can delay a run."""
