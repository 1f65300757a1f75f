"""One batch through a model: static buffers, graphs, sampling, grammar masks and verification."""
