"""Options and variables."""
