"""Inside a worker's process: its weights, its KV pool, and the threads that compute and copy."""
