"""Attention over the paged pool: the kernel, and the plans that it follows."""
