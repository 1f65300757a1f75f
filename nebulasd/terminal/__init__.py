"""The commands `generate` and `chat`, and what they print."""
