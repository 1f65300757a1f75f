"""Records of what has happened: an engine's counters, a run's metrics, and timelines."""
