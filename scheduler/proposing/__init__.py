"""Where proposals come from, and the one path by which they reach a request."""
