"""Starting, watching and restarting workers, on one machine or on many."""
