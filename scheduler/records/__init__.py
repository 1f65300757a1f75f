"""What has happened: totals, the figures of a run, and timelines."""
