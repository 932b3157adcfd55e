"""What acts on verdicts. Each output gets every outcome, with the one stream of incident changes."""
