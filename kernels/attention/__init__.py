"""Paged attention: the kernel, and the plans that it follows."""
