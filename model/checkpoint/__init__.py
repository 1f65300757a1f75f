"""Fetching a checkpoint, parsing its config and checking its tensors, all without importing torch."""
