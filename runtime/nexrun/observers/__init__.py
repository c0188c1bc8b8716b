"""Who hears of the engine's events. Each file is one receiver, and none can delay a run."""
