"""What follows from the rules: incidents, their changes, the summary, sampling and recovery."""
