"""The one decoder, and loading its weights."""
