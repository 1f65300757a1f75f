"""The scheduler's state. Each table is the only writer of its columns."""
