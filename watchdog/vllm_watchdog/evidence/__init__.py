"""What is kept in memory for a bundle or a report."""
