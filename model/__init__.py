"""Qwen3 and Llama over a paged KV pool: config, weights, forward, graphs, drafting, verification."""
