"""Proposers that run on draft workers."""
