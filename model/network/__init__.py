"""The decoder that all architectures share, and the loading of its weights."""
