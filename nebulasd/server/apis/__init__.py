"""The request and reply formats of each API."""
