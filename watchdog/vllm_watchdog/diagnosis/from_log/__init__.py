"""The diagnosis of a log. The live rules share its root cause; a finished log has endings of its own."""
