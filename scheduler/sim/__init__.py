"""The scheduler on a virtual clock, and what it is given there."""
