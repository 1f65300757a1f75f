"""Reading prompt files."""
