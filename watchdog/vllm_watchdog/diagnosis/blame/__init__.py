"""Who is at fault in a hang. A wrong name is worse than none."""
