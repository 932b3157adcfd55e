"""Log bytes to events: pure and streaming."""
