"""Each API's own requests and replies."""
