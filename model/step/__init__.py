"""One batch through a model: static buffers, graphs, picks and masks."""
