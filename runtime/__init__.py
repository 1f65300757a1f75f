"""Processes, control plane, host store, transfers and supervision."""
