"""Running models over a paged KV cache: checkpoints, the decoder, graphs, drafting and verification."""
