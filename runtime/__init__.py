"""Runs the scheduler and the models: processes, control plane, host stores, KV transfers and supervision."""
