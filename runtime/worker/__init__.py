"""Inside a worker's process: its weights, its pool, and the lanes that compute and copy."""
