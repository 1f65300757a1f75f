"""The simulator, which runs the scheduler on a virtual clock, and its scenarios, profiles and recordings."""
